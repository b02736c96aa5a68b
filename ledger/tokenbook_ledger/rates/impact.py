"""Computes how the newest list prices would change stored costs, for `doctor` and the Rates page. Writes nothing.

Each event keeps the own rates of the card that priced it, so a contract that starts later does not count as a change.
The notes give one command for each period of own rates, so that their previews add up to the reported amounts.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import polars as pl

from tokenbook_ledger.formatting import format_amount, format_count
from tokenbook_ledger.frames import MONEY
from tokenbook_ledger.periods import Period, to_utc_midnight
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.list_prices import ListPrices
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.pricing.timeline import Timeline, TimelineEntry, load_timeline
from tokenbook_ledger.rates.comparison import (
    COST_AFTER,
    COST_BEFORE,
    IS_CHANGED,
    IS_NEWLY_FLAGGED,
    IS_SENT,
    query_stored_prices,
)
from tokenbook_ledger.rates.list_selection import select_list_prices
from tokenbook_ledger.rates.results import ListPriceImpact
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.scan import NARROW_ROW_FACTOR, plan_scan_windows
from tokenbook_schemas.event import LATEST_TS

MAX_EVENTS = 500_000
_CACHE_TTL_S = 600
_CHANGE_USD = COST_AFTER.fill_null(0) - COST_BEFORE.fill_null(0)
_SUMS = frozendict(
    compared_events=pl.len().cast(pl.Int64),
    changed_events=IS_CHANGED.cast(pl.Int64).sum(),
    newly_flagged_events=IS_NEWLY_FLAGGED.cast(pl.Int64).sum(),
    increase_usd=_CHANGE_USD.filter(_CHANGE_USD > 0).sum().cast(MONEY),
    decrease_usd=-_CHANGE_USD.filter(_CHANGE_USD < 0).sum().cast(MONEY),
)


class _OwnRatePeriod(NamedTuple):
    period: Period
    card: Card
    """A card with the own rates that apply throughout `period`, apart from those of a `fill`."""


class ImpactCache:
    """Computes the impact again after a new revision, or after `_CACHE_TTL_S`. Thread-safe."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._lock = threading.Lock()
        self._timeline: Timeline | None = None
        self._impact: ListPriceImpact | None = None
        self._expires_at = 0.0

    def load_impact(self) -> ListPriceImpact:
        with self._lock:
            timeline = load_timeline(self._db, self._timeline)
            if self._impact is None or timeline is not self._timeline or time.monotonic() > self._expires_at:
                self._impact = compute_impact(self._db, timeline)
                self._timeline, self._expires_at = timeline, time.monotonic() + _CACHE_TTL_S
            return self._impact


def compute_impact(db: Database, timeline: Timeline) -> ListPriceImpact:
    """Price the latest `MAX_EVENTS` events that were priced with other list prices than the newest."""
    newest = select_list_prices(timeline.current.list_prices)
    cards = _upgrade_cards(timeline, newest)
    cutoff, binder = retention.load_retention_cutoff(db), QueryBinder(db)
    where = f"rate_card IN {binder.bind_value(list(cards), 'Array(String)')}"
    outdated = _find_outdated_period(timeline, cards, cutoff)
    period = _limit_period(binder, outdated, where)

    totals: dict[str, Any] = dict.fromkeys(_SUMS, 0)
    own_rate_periods = _list_own_rate_periods(timeline)
    # The calls that are not compared may change too.
    uncompared = (_get_intersection(item.period, Period(outdated.start, period.start)) for item in own_rate_periods)
    change_times = [timestamp for part in uncompared if (timestamp := _find_first_timestamp(binder, part, where))]
    period_starts = pl.Series([item.period.start for item in own_rate_periods])
    for window in plan_scan_windows(db, period, where, binder.params, NARROW_ROW_FACTOR):
        events = query_stored_prices(binder, window, where, {"label": "rate_card"}).filter(IS_SENT)
        for (card_id,), card_events in events.partition_by("label", as_dict=True).items():
            priced = price_events(card_events, Timeline.from_card(cards[card_id]))
            totals = {name: totals[name] + value for name, value in priced.select(**_SUMS).row(0, named=True).items()}
            times = priced.filter(IS_CHANGED)["ts"].sort()
            change_times.extend(times.filter(period_starts.search_sorted(times, side="right").is_first_distinct()))

    repricings = list(_iter_repricings(own_rate_periods, change_times, cutoff))
    impact = ListPriceImpact(
        list_prices=newest.origin,
        is_current=timeline.current.list_prices.id == newest.id,
        compared_from=period.start if period != outdated else None,
        reprice_from=repricings[0].period.start if repricings else None,
        notes=[],
        **totals,
    )
    return impact.model_copy(update={"notes": list(_iter_notes(impact, timeline, repricings))})


def _upgrade_cards(timeline: Timeline, newest: ListPrices) -> dict[str, Card]:
    """Map each outdated card's id to its own rates with `newest`. A card that needs a further unit is not outdated."""
    price_keys = {unit.price_key for unit in newest.units}
    return {
        card.id: Card(newest, card.own)
        for card in timeline.cards.values()
        if card.list_prices.id != newest.id and all(price_keys >= set(rate.model_extra or ()) for rate in card.own.rate)
    }


def _iter_entry_periods(timeline: Timeline) -> Iterator[tuple[TimelineEntry, Period]]:
    """Yield each entry with each period in which it may price a call, in the order of the periods."""
    bounds = sorted({bound for entry in timeline.entries for bound in (entry.start, entry.end)})
    for start, end in pairwise(bounds):
        for entry in (entry for entry in reversed(timeline.entries) if entry.start <= start < entry.end):
            yield entry, Period(start, end)
            if entry.kind != "fill":
                break


def _list_own_rate_periods(timeline: Timeline) -> list[_OwnRatePeriod]:
    """Return consecutive periods that cover all timestamps. Adjacent periods have different own rates."""
    periods: list[_OwnRatePeriod] = []
    for entry, period in _iter_entry_periods(timeline):
        if entry.kind != "fill":
            card = timeline.cards[entry.card]
            start = periods.pop().period.start if periods and periods[-1].card.entries == card.entries else period.start
            periods.append(_OwnRatePeriod(Period(start, period.end), card))
    return periods


def _iter_repricings(
    periods: list[_OwnRatePeriod], change_times: list[datetime], cutoff: datetime
) -> Iterator[_OwnRatePeriod]:
    """Yield the periods that contain one of `change_times`, each from the day of its first one."""
    for period, card in periods:
        if first := min(
            (timestamp for timestamp in change_times if period.start <= timestamp < period.end), default=None
        ):
            start = max(to_utc_midnight(first.date()), period.start, cutoff)
            yield _OwnRatePeriod(Period(start, period.end), card)


def _get_intersection(first: Period, second: Period) -> Period:
    """The result is empty if its start is not before its end."""
    return Period(max(first.start, second.start), min(first.end, second.end))


def _find_outdated_period(timeline: Timeline, cards: Mapping[str, Card], cutoff: datetime) -> Period:
    """Return the retained period outside of which `cards` price no call. It may be empty."""
    periods = [period for entry, period in _iter_entry_periods(timeline) if entry.card in cards and period.end > cutoff]
    return Period(max(periods[0].start, cutoff), periods[-1].end) if periods else Period(cutoff, cutoff)


def _limit_period(binder: QueryBinder, period: Period, where: str) -> Period:
    """Move the start of `period` forward until it has at most `MAX_EVENTS` rows. `ts` leads the table's sort key."""
    in_period = binder.build_period_condition("ts", period.start, period.end)
    sql = f"SELECT ts FROM usage_raw WHERE {in_period} AND {where} ORDER BY ts DESC LIMIT 1 OFFSET {MAX_EVENTS}"
    rows = binder.db.query_rows(sql, binder.params)
    return Period(rows[0]["ts"] + timedelta.resolution, period.end) if rows else period


def _find_first_timestamp(binder: QueryBinder, period: Period, where: str) -> datetime | None:
    if period.start >= period.end:
        return None
    in_period = binder.build_period_condition("ts", period.start, period.end)
    rows = binder.db.query_rows(
        f"SELECT ts FROM usage_raw WHERE {in_period} AND {where} ORDER BY ts LIMIT 1", binder.params
    )
    return rows[0]["ts"] if rows else None


def _iter_notes(impact: ListPriceImpact, timeline: Timeline, repricings: list[_OwnRatePeriod]) -> Iterator[str]:
    if impact.is_current and not impact.reprice_from:
        return
    newest = f"{impact.list_prices} with this release's supplement"
    if impact.is_current:
        yield f"Some stored calls were priced before the current list prices ({newest})."
    else:
        yield f"The current card does not have the newest list prices ({newest})."
    if impact.changed_events:
        yield (
            f"They would change {format_count(impact.changed_events, 'stored call')}:"
            f" {format_amount(impact.increase_usd)} more, {format_amount(impact.decrease_usd)} less,"
            f" and {impact.newly_flagged_events:,} newly flagged as approximate or unpriced."
        )
    else:
        yield "They would change no stored price."
    if impact.compared_from:
        compared = f"{format_count(impact.compared_events, 'call')} from {impact.compared_from:%F %R} UTC on"
        yield f"That covers only the latest {compared}; the preview of the re-pricing covers all."
    if not impact.is_current:
        yield 'Review them with `tokenbook rates diff`, and adopt them with `tokenbook rates apply --reason "Upgrade"`.'
    if repricings:
        step = "Preview and re-price" if impact.is_current else "Then preview and re-price"
        scope = ", one command for each period of your own rates," if len(repricings) > 1 else ""
        commands = ", then ".join(f"`{_format_command(item, timeline.current)}`" for item in repricings)
        yield f"{step} past calls{scope} with {commands}."
    if any(_has_fill_with_other_rates(timeline, item) for item in repricings):
        yield (
            "That also replaces the prices that `rates reprice --unpriced` set with other own rates, so its total may"
            " differ. Run that again afterwards for the calls that lose their price."
        )


def _format_command(repricing: _OwnRatePeriod, current: Card) -> str:
    period, card = repricing
    options = [f"--from {_format_bound(period.start)}"]
    if period.end < LATEST_TS:
        options.append(f"--to {_format_bound(period.end)}")
    if card.entries != current.entries:
        options.append(f"--card {card.id} --newest-list-prices")
    return f"tokenbook rates reprice {' '.join(options)}"


def _format_bound(timestamp: datetime) -> str:
    return timestamp.astimezone(UTC).isoformat().replace("+00:00", "Z").removesuffix("T00:00:00Z")


def _has_fill_with_other_rates(timeline: Timeline, repricing: _OwnRatePeriod) -> bool:
    return any(
        timeline.cards[entry.card].entries != repricing.card.entries
        for entry, period in _iter_entry_periods(timeline)
        if period.start < repricing.period.end and repricing.period.start < period.end
    )
