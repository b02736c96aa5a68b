"""Rounds a call's time and size to the values at which a rate changes, so that many calls share a tariff."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np

from tokenbook_ledger.pricing.adjustments import matches_time_of_week
from tokenbook_ledger.pricing.list_prices import ListPrices, is_in_daily_range
from tokenbook_ledger.pricing.supplement import SECONDS_PER_DAY

_SECOND_US = 10**6
WEEK_US = 7 * SECONDS_PER_DAY * _SECOND_US
EPOCH_TIME_OF_WEEK_US = 3 * SECONDS_PER_DAY * _SECOND_US  # a Thursday


class Breakpoints:
    """`own_timestamps_us` and `own_sizes` are the bounds of the user's entries."""

    def __init__(self, list_prices: ListPrices, own_timestamps_us: Iterable[int], own_sizes: Iterable[int]) -> None:
        schedules, adjustments = list_prices.schedules, list_prices.supplement.adjustment
        timestamps_s = {schedule.get("from_s", 0) for schedule in schedules}
        timestamps_s.update(bound for entry in adjustments for bounds in entry.periods_s for bound in bounds)
        timestamps_us = sorted({0, *own_timestamps_us, *(bound * _SECOND_US for bound in timestamps_s)})

        sizes = {size for schedule in schedules for tiers in schedule["rates"].values() for size, _ in tiers}
        sizes.update(own_sizes, (entry.above_input_tokens for entry in adjustments if entry.above_input_tokens))
        self.input_tokens = sorted({0, *(size + 1 for size in sizes)})

        first_times_us = _map_times_of_week(list_prices)
        # For each dimension, the ascending starts of its intervals, and the value that represents each interval.
        self.starts = timestamps_us, list(first_times_us), self.input_tokens
        self._values = timestamps_us, list(first_times_us.values()), self.input_tokens

    def round_call(self, timestamp_us: int, input_tokens: int) -> list[int]:
        """Return the rounded timestamp, time since Monday 00:00 UTC in microseconds, and input token count."""
        numbers = timestamp_us, (timestamp_us + EPOCH_TIME_OF_WEEK_US) % WEEK_US, input_tokens
        dimensions = zip(self.starts, self._values, numbers, strict=True)
        return [values[bisect_right(starts, number) - 1] for starts, values, number in dimensions]

    def round_columns(self, timestamps_us: Any, input_tokens: Any) -> list[Any]:
        """Like `round_call`, for numpy arrays."""
        columns = timestamps_us, (timestamps_us + EPOCH_TIME_OF_WEEK_US) % WEEK_US, input_tokens
        dimensions = zip(self.starts, self._values, columns, strict=True)
        return [np.array(values)[np.searchsorted(starts, column, "right") - 1] for starts, values, column in dimensions]


def _map_times_of_week(list_prices: ListPrices) -> dict[int, int]:
    """Map each time of week at which a rate can change to the first one that selects the same rates."""
    entries = [entry for entry in list_prices.supplement.adjustment if entry.hours or entry.weekdays]
    daily_ranges = {tuple(schedule["daily_s"]) for schedule in list_prices.schedules if "daily_s" in schedule}
    times_of_day_s = {0}.union(*daily_ranges, *(bounds for entry in entries for bounds in entry.hours_s))
    first_by_selection: dict[tuple[bool, ...], int] = {}
    first_times_us = {}
    for weekday, time_of_day_s in product(range(7), sorted(times_of_day_s)):
        selection = (
            *(is_in_daily_range(time_of_day_s, *bounds) for bounds in daily_ranges),
            *(matches_time_of_week(entry, weekday, time_of_day_s) for entry in entries),
        )
        time_of_week_us = (weekday * SECONDS_PER_DAY + time_of_day_s) * _SECOND_US
        first_times_us[time_of_week_us] = first_by_selection.setdefault(selection, time_of_week_us)
    return first_times_us
