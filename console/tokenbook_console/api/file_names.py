"""Names downloaded files by their subject, filters and period."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, time
from urllib.parse import quote

from tokenbook_ledger.periods import DAY, MAX_TIMESTAMP, MIN_TIMESTAMP, Period

_MAX_LABEL_BYTES = 150
"""With the period and the suffix, a name stays below the 255 bytes that file systems allow."""


def build_file_stem(
    subject: str, filters: Mapping[str, str | Sequence[str] | None] = frozendict(), period: Period | None = None
) -> str:
    """Return a name such as `tokenbook-calls_tenant-acme_2027-01-01_to_2027-01-31`.

    A value of `filters` that is None or an empty string is omitted. An empty string in a sequence is written as `none`.
    """
    labels = [f"tokenbook-{subject}"]
    for name, values in filters.items():
        if values:
            texts = [values] if isinstance(values, str) else [value or "none" for value in values]
            labels.append(f"{name.replace('!', '-not')}-{'-or-'.join(texts)}")
    label = re.sub(r"[^\w.]+", "-", "_".join(labels)).encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")
    return f"{label}_{_format_period(period)}" if period else label


def build_content_disposition(file_name: str) -> str:
    """Return the header's value for an attachment. A name that is not ASCII is also encoded as in RFC 6266."""
    ascii_name = re.sub(r"[^\w.-]", "_", file_name, flags=re.ASCII)
    header = f'attachment; filename="{ascii_name}"'
    return header if ascii_name == file_name else f"{header}; filename*=UTF-8''{quote(file_name, safe='')}"


def _format_period(period: Period) -> str:
    """A period that ends at midnight is named by its inclusive last day."""
    first = "start" if period.start == MIN_TIMESTAMP else _format_boundary(period.start)
    if period.end == MAX_TIMESTAMP:
        return f"from_{first}"
    return f"{first}_to_{_format_boundary(period.end - DAY if period.end.time() == time.min else period.end)}"


def _format_boundary(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d}" if timestamp.time() == time.min else f"{timestamp:%Y-%m-%dT%H%M}Z"
