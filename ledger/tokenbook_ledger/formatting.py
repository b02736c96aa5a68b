from datetime import timedelta
from decimal import ROUND_DOWN, Context, Decimal

from tokenbook_schemas.decimals import format_plain_decimal

_FOUR_DIGITS = Context(prec=4)


def format_significant(number: Decimal) -> str:
    """Round `number` to four significant digits. Unlike the `g` format, this never writes an exponent."""
    return format_plain_decimal(_FOUR_DIGITS.plus(number))


def format_amount(usd: Decimal, places: int | None = None, *, signed: bool = False) -> str:
    """Round `usd` to `places`. The default is cents, or four significant digits for less than a dollar.

    A non-zero amount never rounds to zero: it gets four significant digits instead.
    """
    magnitude = Decimal(usd).copy_abs()
    digits = f"{magnitude:,.{2 if places is None else places}f}"
    if magnitude and (not digits.strip("0.") or (places is None and magnitude < 1)):
        whole, _, fraction = format_significant(magnitude).partition(".")
        digits = f"{whole}.{fraction:0<2}"
    return f"{'-' if usd < 0 else '+' if signed and usd else ''}${digits}"


def format_cost(usd: Decimal, is_partial: bool) -> str:
    """A partial cost is a lower bound. A lower bound of zero is shown as unknown, so that it is not read as free."""
    if not is_partial:
        return format_amount(usd)
    return f"≥ {format_amount(usd)}" if usd else "unknown"


def round_down_amount(usd: Decimal) -> Decimal:
    """Truncate `usd` to the digits that `format_amount` shows, so that the text can be copied as a minimum."""
    return usd.quantize(Decimal("0.01"), ROUND_DOWN) if usd >= 1 else Context(prec=4, rounding=ROUND_DOWN).plus(usd)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_timespan(duration: timedelta) -> str:
    """Round `duration` to the largest unit that fits into it at least twice."""
    seconds = max(duration.total_seconds(), 0)
    for unit_seconds, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= 2 * unit_seconds:
            return format_count(round(seconds / unit_seconds), unit)
    return format_count(round(seconds), "second")
