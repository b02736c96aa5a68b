"""Parses timestamps and durations, and defines time and date ranges. A timestamp without an offset is UTC."""

import re
from calendar import monthrange
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Self

from tokenbook_ledger.errors import UserError
from tokenbook_schemas import durations

MIN_TIMESTAMP = datetime(2000, 1, 1, tzinfo=UTC)
MAX_TIMESTAMP = datetime(2101, 1, 1, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
MAX_RANGE_DAYS = 7500

_EMPTY_RANGE_MESSAGE = "`from` must be earlier than `to`, which is exclusive. For one day, set `to` to the next day."


def parse_timestamp(text: str, parameter: str = "The value") -> datetime:
    """Parse an ISO 8601 month, date or time, and clamp it to `MIN_TIMESTAMP` and `MAX_TIMESTAMP`."""
    # URL decoding turns the offset's unescaped + into a space.
    iso_text = re.sub(r"(T[\d:.]+) (\d\d:?\d\d)$", r"\1+\2", text.strip().upper())
    try:
        timestamp = datetime.fromisoformat(f"{iso_text}-01" if re.fullmatch(r"\d{4}-\d\d", iso_text) else iso_text)
    except ValueError:
        raise UserError(f"{parameter} is not a time. Write 2027-01, 2027-01-31 or 2027-01-31T09:30:00Z.") from None
    timestamp = timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return min(max(timestamp, MIN_TIMESTAMP), MAX_TIMESTAMP).astimezone(UTC)


def to_utc_midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def parse_duration(text: str, parameter: str = "The value") -> timedelta:
    try:
        return durations.parse_duration(text)
    except ValueError:
        raise UserError(f"{parameter} is not a duration. {durations.FORMAT_HINT}") from None


@dataclass(frozen=True)
class Period:
    """The half-open time range [`start`, `end`)."""

    start: datetime = MIN_TIMESTAMP
    end: datetime = MAX_TIMESTAMP

    @classmethod
    def parse(cls, start: str | None = None, end: str | None = None, since: str | None = None) -> Self:
        """`since` is a duration before `end`, or before the current time if `end` is omitted."""
        if since and start:
            raise UserError("Give `since` or `from`, not both.")
        end_time = parse_timestamp(end, "`to`") if end else datetime.now(UTC) if since else MAX_TIMESTAMP
        if since:
            start_time = max(end_time - parse_duration(since, "`since`"), MIN_TIMESTAMP)
        else:
            start_time = parse_timestamp(start, "`from`") if start else MIN_TIMESTAMP
        if start_time >= end_time:
            raise UserError(_EMPTY_RANGE_MESSAGE)
        return cls(start_time, end_time)

    def shift_back(self, shift: timedelta) -> Period:
        end = min(self.end, datetime.now(UTC))
        return Period(max(self.start - shift, MIN_TIMESTAMP), max(end - shift, MIN_TIMESTAMP))

    def align_inward(self, unit: timedelta) -> Period:
        """Round `start` up and `end` down to a multiple of `unit`. If no unit fits, return an empty period at `end`."""
        start = self.start + -(self.start - MIN_TIMESTAMP) % unit
        end = self.end - (self.end - MIN_TIMESTAMP) % unit
        return Period(start, end) if start < end else Period(self.end, self.end)


@dataclass(frozen=True)
class DateRange:
    """The UTC days in [`start`, `end`). The length is limited to `MAX_RANGE_DAYS`, because callers iterate over it."""

    start: date
    end: date

    def __post_init__(self) -> None:
        if (self.end - self.start).days > MAX_RANGE_DAYS:
            raise UserError(f"{self} is more than {MAX_RANGE_DAYS:,} days. Use a shorter period.")

    @classmethod
    def parse_month(cls, text: str) -> Self:
        if not re.fullmatch(r"20\d\d-(0[1-9]|1[0-2])", text.strip()):
            raise UserError("The value is not a month. Write 2027-01.")
        start, end = get_period_bounds("month", parse_timestamp(text))
        return cls(start.date(), end.date())

    @classmethod
    def from_days(cls, days: Collection[date]) -> Self:
        """Return the shortest range that contains `days`, which must not be empty."""
        return cls(min(days), max(days) + DAY)

    def to_period(self) -> Period:
        return Period(to_utc_midnight(self.start), to_utc_midnight(self.end))

    def __iter__(self) -> Iterator[date]:
        return (self.start + DAY * offset for offset in range((self.end - self.start).days))

    def __contains__(self, day: date) -> bool:
        return self.start <= day < self.end

    def __str__(self) -> str:
        return f"{self.start} to {self.end - DAY}"


@dataclass(frozen=True)
class DateFilter:
    """A request's `from` and exclusive `to` dates. Unlike in `DateRange`, either bound may be omitted."""

    start: date | None = None
    end: date | None = None

    @classmethod
    def parse(cls, start: str | None, end: str | None) -> Self:
        timestamps = [
            parse_timestamp(start, "`from`") if start else None,
            parse_timestamp(end, "`to`") if end else None,
        ]
        if any(timestamp and timestamp.time() != time() for timestamp in timestamps):
            raise UserError("`from` and `to` must be dates or months, because bills are compared by UTC day.")
        start_day, end_day = (timestamp.date() if timestamp else None for timestamp in timestamps)
        if start_day and end_day and start_day >= end_day:
            raise UserError(_EMPTY_RANGE_MESSAGE)
        return cls(start_day, end_day)

    def __contains__(self, day: date) -> bool:
        return (self.start or date.min) <= day < (self.end or date.max)


type DateBounds = DateRange | DateFilter


def get_period_bounds(period: str, now: datetime, billing_day: int = 1) -> tuple[datetime, datetime]:
    """Return the start and the exclusive end of the `period`, "day", "week" or "month", that contains `now`.

    A week starts on Monday. A month starts on `billing_day`, or on its last day if it is shorter.
    """
    day = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        return day, day + DAY
    if period == "week":
        monday = day - day.weekday() * DAY
        return monday, monday + 7 * DAY
    previous, current, following = (_get_billing_date(day, offset, billing_day) for offset in (-1, 0, 1))
    return (current, following) if current <= day else (previous, current)


def _get_billing_date(day: datetime, month_offset: int, billing_day: int) -> datetime:
    year, month_index = divmod(day.year * 12 + day.month - 1 + month_offset, 12)
    return day.replace(year, month_index + 1, min(billing_day, monthrange(year, month_index + 1)[1]))
