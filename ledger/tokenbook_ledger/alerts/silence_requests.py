"""The parameters of silences and acknowledgements, which are also the API's request bodies."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import parse_duration
from tokenbook_ledger.rates.requests import Reason
from tokenbook_schemas.durations import format_duration
from tokenbook_schemas.limits import MAX_LABEL_CHARS
from tokenbook_schemas.rules import Severity

MAX_DURATION = timedelta(days=31)
MAX_LABELS = 5  # four fields of `group_by`, and the `trace_id` of a run

_Text = Annotated[str, StringConstraints(max_length=MAX_LABEL_CHARS)]


class ExpiringRequest(BaseModel, extra="forbid", use_attribute_docstrings=True):
    duration: _Text
    """The time until it expires, such as `90m` or `2d`. At most `31d`."""
    reason: Reason
    """Recorded in the audit log."""


class SilenceRequest(ExpiringRequest):
    rule: _Text = ""
    """The name of a rule or budget. Default: all, which requires `labels`."""
    labels: Annotated[dict[_Text, _Text], Field(max_length=MAX_LABELS)] = {}
    """An alert matches if it has all these labels. Default: every alert of `rule`."""


class AcknowledgementRequest(ExpiringRequest):
    alert_id: _Text
    """The `alert_id` of an active alert, or a prefix that is unique among them."""
    severity: Severity | None = None
    """The severity that the caller saw. The request fails if the alert now has another."""


def parse_silence_duration(text: str) -> timedelta:
    if (duration := parse_duration(text, "`duration`")) > MAX_DURATION:
        raise UserError(f"`duration` must be at most {format_duration(MAX_DURATION)}, not {text}.")
    return duration


def parse_labels(pairs: Sequence[str]) -> dict[str, str]:
    """Parse `NAME=VALUE` pairs. An empty value matches the group that has no value for that label."""
    labels: dict[str, str] = {}
    for pair in pairs:
        name, separator, value = (part.strip() for part in pair.partition("="))
        if not (name and separator):
            raise UserError(f"{pair!r} is not a label. Write NAME=VALUE, such as tenant=acme.")
        if labels.setdefault(name, value) != value:
            raise UserError(f"The label {name!r} has two values. Create one silence for each.")
    return labels
