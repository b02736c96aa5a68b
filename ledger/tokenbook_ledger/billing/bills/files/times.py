"""Parses dates in spreadsheet formats. The order of day and month is detected from the whole file."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import polars as pl
from dateutil import parser

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateBounds
from tokenbook_schemas.event import EARLIEST_TS, LATEST_TS

_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
_YEAR_LAST_PATTERN = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\b(.*)")
_MONTH_PATTERN = re.compile(r"(\d{4})[-/.](\d\d?)|(\d\d?|[^\W\d]+)[-/. ](\d{4}|\d\d)")
_DISTINCT_DEFAULT_DATES = (datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 2, tzinfo=UTC))


def truncate_to_minutes(cells: pl.Series) -> pl.Series:
    """Remove the seconds, to bound the number of distinct timestamps in a file."""
    return cells.str.replace(r"(\d:\d\d):\d\d(?:[.,]\d+)?", "$1")


def parse_timestamps(
    texts: Collection[str], expected_days: DateBounds, describe: Callable[[str], str], *, month_first: bool = False
) -> dict[str, datetime]:
    """Map each text to the start of its UTC hour. `expected_days` disambiguates dates such as 03/04/2026.

    So does `month_first`, but only if that order gives the shorter span, because a spreadsheet can change the order.
    """
    year_last_matches = {text: match for text in texts if (match := _YEAR_LAST_PATTERN.fullmatch(text))}
    timestamps = {text: _try_parse_hour(text) for text in texts if text not in year_last_matches}
    interpretations = [
        {text: _try_parse_hour(_format_year_first(match, day_first)) for text, match in year_last_matches.items()}
        for day_first in (False, True)
    ]
    most_parsed = min(interpretations, key=lambda hours: list(hours.values()).count(None))
    candidates = [hours for hours in interpretations if all(hours.values())] or [most_parsed]
    if len(candidates) == 2 and candidates[0] != candidates[1]:
        match_counts = [sum(hour.date() in expected_days for hour in hours.values() if hour) for hours in candidates]
        if all(match[2] == "." for match in year_last_matches.values()):
            candidates.reverse()
        elif match_counts[0] != match_counts[1] and max(match_counts) == len(year_last_matches):
            candidates = [candidates[match_counts.index(max(match_counts))]]
        elif not month_first or _measure_span(candidates[0]) >= _measure_span(candidates[1]):
            text = min(text for text in year_last_matches if candidates[0][text] != candidates[1][text])
            raise UserError(
                f"{describe(text)} is ambiguous: the day or the month may come first."
                " Save dates as 2027-01-31, or pass the bill's period with --from and --to."
            )
    timestamps |= candidates[0]
    if unparsed := [text for text, timestamp in timestamps.items() if not timestamp]:
        raise UserError(f"{describe(min(unparsed))} is not a date. Write dates as 2027-01-31.")
    return {text: timestamp for text, timestamp in timestamps.items() if timestamp}


def parse_months(texts: Collection[str], expected_days: DateBounds) -> dict[str, date]:
    """Map each text, a month or a date, to the first day of its month."""
    month_matches = {text: match for text in texts if (match := _MONTH_PATTERN.fullmatch(text))}
    timestamps = parse_timestamps([text for text in texts if text not in month_matches], expected_days, repr)
    for text, match in month_matches.items():
        year, month = match[1] or match[4], match[2] or match[3]
        if not (timestamp := _try_parse_hour(f"{'20' * (len(year) == 2)}{year}-{month:0>2}-01")):
            raise UserError(f"{text!r} is not a month. Write 2027-01.")
        timestamps[text] = timestamp
    return {text: timestamp.date().replace(day=1) for text, timestamp in timestamps.items()}


def list_interpretations(text: str) -> list[datetime]:
    """Return each UTC hour that `text` can mean: two for 03/04/2026, and none if it is not a date."""
    match = _YEAR_LAST_PATTERN.fullmatch(text)
    texts = [_format_year_first(match, day_first) for day_first in (False, True)] if match else [text]
    return list(filter(None, map(_try_parse_hour, texts)))


@lru_cache(maxsize=1024)
def is_longer_than_day(start: datetime, end: str, is_end_inclusive: bool = False) -> bool:
    """Return whether every interpretation of `end` is over 25 hours, the longest local day, after `start`.

    If `is_end_inclusive`, the period includes the day of `end`.
    """
    durations = [timestamp - start for timestamp in list_interpretations(end) if timestamp >= start]
    return bool(durations) and min(durations) + timedelta(days=is_end_inclusive) > timedelta(hours=25)


def _measure_span(hours: Mapping[str, datetime | None]) -> timedelta:
    timestamps = [timestamp for timestamp in hours.values() if timestamp]
    return max(timestamps) - min(timestamps)


def _format_year_first(match: re.Match[str], day_first: bool) -> str:
    day, month = (match[1], match[3]) if day_first else (match[3], match[1])
    return f"{'20' * (len(match[4]) == 2)}{match[4]}-{month:0>2}-{day:0>2}{match[5]}" if int(month) <= 12 else ""


def _try_parse_hour(text: str) -> datetime | None:
    try:
        timestamp = _parse_datetime(text)
        timestamp = timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    except ValueError, ArithmeticError, parser.UnknownTimezoneWarning:
        return None
    return timestamp.replace(minute=0, second=0, microsecond=0) if EARLIEST_TS <= timestamp < LATEST_TS else None


def _parse_datetime(text: str) -> datetime:
    if unix_match := re.fullmatch(r"(\d(?:\D?\d{3}){3})(?:000|[.,]\d+)?", text):
        return datetime.fromtimestamp(int(re.sub(r"\D", "", unix_match[1])), UTC)
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(float(text.replace(",", ".")) * 86400))
    try:
        return datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
            parsed, reparsed = (parser.parse(text[:64], default=default) for default in _DISTINCT_DEFAULT_DATES)
    if parsed != reparsed:
        raise ValueError("the text omits the day, the month or the year")
    return parsed
