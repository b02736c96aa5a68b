"""The Jinja filters that format numbers, times and names."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

from markupsafe import Markup, escape

from tokenbook_ledger.alerts import messages
from tokenbook_ledger.formatting import format_amount, format_cost, format_count, format_timespan
from tokenbook_ledger.periods import DAY, MAX_TIMESTAMP, Period
from tokenbook_ledger.reporting.completeness import compute_cost_share, list_call_gaps
from tokenbook_schemas.decimals import format_plain_decimal

type Number = Decimal | float | int
MISSING_VALUE = "\N{EN DASH}"
_MINUS = "\N{MINUS SIGN}"


def format_usd(amount: Decimal | None, *, signed: bool = False) -> str:
    """The precision depends only on `amount`, so that a figure has the same text on every page."""
    return MISSING_VALUE if amount is None else format_amount(amount, signed=signed)


def format_number(number: Number | None) -> str:
    return MISSING_VALUE if number is None else f"{number:,.0f}"


def format_compact(number: int) -> str:
    for scale, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if number >= scale * 0.99995:
            return f"{number / scale:,.1f}{suffix}"
    return format_number(number)


def compute_share(part: Number | None, total: Number | None) -> float | None:
    return None if part is None or not total else float(part) / float(total)


def format_percent(fraction: float | None, *, signed: bool = False) -> str:
    """Only exactly 0 is shown as 0%, and no `fraction` below 1 is rounded up to 100%."""
    if fraction is None:
        return MISSING_VALUE
    sign, magnitude = _MINUS if fraction < 0 else "+" if signed and fraction else "", abs(fraction)
    if 0 < magnitude < 0.001:
        return f"{sign.lstrip('+')}<0.1%"
    return f"{sign}{0.999 if 0.999 < magnitude < 1 else magnitude:,.1%}"


def format_timestamp(value: datetime | str | None, *, seconds: bool = False) -> str:
    if value is None:
        return MISSING_VALUE
    timestamp = (datetime.fromisoformat(value) if isinstance(value, str) else value).astimezone(UTC)
    return f"{format_date(timestamp)}, {timestamp:{'%H:%M:%S' if seconds else '%H:%M'}}"


def format_date(value: date) -> str:
    return f"{value.day} {value:%b %Y}"


def format_date_range(first: date, last: date) -> str:
    """`first` and `last` are inclusive."""
    return format_date(first) if first == last else f"{format_date(first)} to {format_date(last)}"


def format_period_params(period: Period) -> dict[str, str | None]:
    """Return the query parameters that select exactly `period`, at any later time. None removes a parameter."""
    bounds = (bound.astimezone(UTC).isoformat() for bound in (period.start, period.end))
    start, end = (text.replace("+00:00", "Z").removesuffix("T00:00:00Z") for text in bounds)
    return {"since": None, "from": start, "to": None if period.end == MAX_TIMESTAMP else end}


def format_month(value: str) -> str:
    return f"{date.fromisoformat(f'{value}-01'):%B %Y}"


def format_rate(amount: Decimal | None) -> str:
    """Show all significant decimal places of `amount`, at least 2 and at most 12."""
    if amount is None:
        return MISSING_VALUE
    places = len(format_plain_decimal(amount).partition(".")[2])
    return format_amount(amount, min(max(places, 2), 12))


def join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_latency(ms: float | None) -> str:
    return MISSING_VALUE if ms is None else f"{ms:,.0f} ms" if ms < 1000 else f"{ms / 1000:,.2f} s"


def format_label(name: str) -> str:
    if name.startswith(("tags.", "tag.")):
        return name
    return re.sub(r"(?i)\b(http|rag|otlp|ttft)\b", lambda match: match[0].upper(), name.replace("_", " ").capitalize())


def render_inline_code(text: str) -> Markup:
    """Escape `text`, and convert its backtick spans to `<code>` elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


_MONEY_FILTERS = (format_usd, format_cost, format_rate)
_NUMBER_FILTERS = (format_compact, format_count, compute_share, compute_cost_share, format_percent)
_TIME_FILTERS = (format_timestamp, format_date, format_date_range, format_month, format_timespan, format_latency)
_TEXT_FILTERS = (format_label, join_names, render_inline_code)
FILTERS: Mapping[str, Callable[..., Any]] = frozendict(
    {function.__name__: function for function in (*_MONEY_FILTERS, *_NUMBER_FILTERS, *_TIME_FILTERS, *_TEXT_FILTERS)}
) | {
    "number": format_number,
    "period_params": format_period_params,
    "call_url": lambda event: f"/calls/{event.event_id}?ts={event.ts:%FT%T.%fZ}",
    "call_gaps": lambda total: list_call_gaps(vars(total)),
    "exact": lambda amount: format_plain_decimal(Decimal(amount)),
    "ago": lambda timestamp: f"{format_timespan(datetime.now(UTC) - timestamp)} ago",
    "sentence": lambda text: text[:1].upper() + text[1:],
    "next_day": lambda value: value + DAY,
    "day_before": lambda value: value - DAY,
    "measured": lambda value, measure: messages.format_measure_value(measure, Decimal(value)),
}
