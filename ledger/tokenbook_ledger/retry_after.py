import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime


def parse_retry_after(header: str, max_seconds: float) -> float | None:
    """Return the delay in seconds, up to `max_seconds`. Return None unless `header` is a number or an HTTP date."""
    text = header.strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return min(float(text), max_seconds)
    try:
        retry_at = parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return None
    delay = retry_at.replace(tzinfo=retry_at.tzinfo or UTC) - datetime.now(UTC)
    return min(max(delay.total_seconds(), 0), max_seconds)
