"""Computes the cost of stored events under other prices, without writing."""

from collections.abc import Sequence

import polars as pl

from tokenbook_ledger.frames import MONEY
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.pricing.timeline import Timeline, load_timeline
from tokenbook_ledger.rates import comparison
from tokenbook_ledger.rates.changes import resolve_repricing
from tokenbook_ledger.rates.preview_cache import PreviewedUpdates, store_previewed_updates
from tokenbook_ledger.rates.price_updates import UPDATE_COLUMNS, encode_price_updates
from tokenbook_ledger.rates.repricing import Job, build_entry_condition
from tokenbook_ledger.rates.requests import RepriceRequest, WhatIfRequest
from tokenbook_ledger.rates.results import (
    PriceComparison,
    PriceComparisonRow,
    PriceComparisonSums,
    RepriceConfirmation,
    RepricePreview,
)
from tokenbook_ledger.reporting.completeness import IngestionGaps, query_ingestion_gaps
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.scan import NARROW_ROW_FACTOR, ScanWindow, plan_scan_windows
from tokenbook_ledger.storage.scan_pages import map_windows

_COUNT_EXPRESSIONS = frozendict(
    calls=pl.col("part") == 0,
    changed_events=comparison.IS_CHANGED,
    unpriced_before=comparison.IS_UNPRICED_BEFORE,
    unpriced_after=comparison.IS_UNPRICED_AFTER,
    approximate_after=comparison.IS_APPROXIMATE_AFTER,
    newly_unpriced=comparison.IS_NEWLY_UNPRICED,
    cost_before_is_partial=comparison.IS_PARTIAL_BEFORE,
    cost_after_is_partial=comparison.IS_PARTIAL_AFTER,
)
_COST_EXPRESSIONS = frozendict(cost_before_usd=comparison.COST_BEFORE, cost_after_usd=comparison.COST_AFTER)
_SUM_BEFORE, _SUM_AFTER = pl.col("cost_before_usd"), pl.col("cost_after_usd")
_IS_FULLY_PRICED = pl.col("unpriced_after") == 0
_HAS_COST = _IS_FULLY_PRICED | (_SUM_AFTER > 0)
_OUTCOME_EXPRESSIONS = frozendict(
    cost_after_usd=pl.when(_HAS_COST).then(_SUM_AFTER),
    change_usd=pl.when(_HAS_COST & (pl.col("newly_unpriced") == 0)).then(_SUM_AFTER - _SUM_BEFORE),
    pricing_after=pl.when(_IS_FULLY_PRICED)
    .then(pl.lit("priced"))
    .when(_HAS_COST)
    .then(pl.lit("partly_unpriced"))
    .otherwise(pl.lit("unpriced")),
)
_PARTIAL_COLUMNS = ("cost_before_is_partial", "cost_after_is_partial")
_SUM_DTYPES = frozendict.fromkeys(_COUNT_EXPRESSIONS, pl.Int64()) | dict.fromkeys(_COST_EXPRESSIONS, MONEY)
_EMPTY_SUMS = pl.DataFrame(schema={"label": pl.String(), **_SUM_DTYPES})


def preview_repricing(db: Database, request: RepriceRequest, by: str = "tenant") -> Job[RepricePreview]:
    """Validate `request` immediately. The job computes the change, for a fill only of the unpriced calls."""
    timeline = load_timeline(db)
    entry, card = resolve_repricing(db, timeline, request)
    new_timeline, changed_months = timeline.copy_with_entry(entry, card), set[str]()
    period, where, binder = Period(entry.start, entry.end), build_entry_condition(entry), QueryBinder(db)

    def run_preview() -> Job[RepricePreview]:
        gaps = query_ingestion_gaps(db, period)
        columns, previewed = UPDATE_COLUMNS | {"label": _resolve_label(binder, by)}, PreviewedUpdates(db, new_timeline)

        def price_window(window: ScanWindow) -> tuple[ScanWindow, pl.DataFrame, bytes, pl.Series]:
            priced = price_events(comparison.query_stored_prices(binder, window, where, columns), new_timeline)
            days = priced.select(pl.col("ts").filter(comparison.IS_CHANGED & comparison.IS_SENT).dt.date().unique())
            return window, _sum_by_label(priced), encode_price_updates(priced, entry), days["ts"]

        sums = _EMPTY_SUMS
        windows = plan_scan_windows(db, period, where, row_factor=NARROW_ROW_FACTOR)
        for (window, window_sums, updates, changed_days), progress in map_windows(price_window, windows):
            sums = _add_sums(sums, window_sums)
            previewed.add_window(window, updates)
            changed_months.update(f"{day:%Y-%m}" for day in changed_days)
            yield progress
        store_previewed_updates(previewed)

        result = _build_comparison(by, sums, gaps)
        fields = {"from": entry.start, "to": entry.end, "revision": entry.revision, "previewed_card": card.id}
        # The audit trail records the change of the ledger's total, from which a call without a price drops out.
        change_usd = (result.total.cost_after_usd or 0) - result.total.cost_before_usd
        confirm = RepriceConfirmation.model_validate(fields | {"previewed_change_usd": change_usd})
        return RepricePreview(**dict(result), changed_months=sorted(changed_months), confirm=confirm)

    return run_preview()


def preview_what_if(db: Database, request: WhatIfRequest) -> Job[PriceComparison]:
    """Price the same usage under another card, or as if another provider or model had served it."""
    overrides = [pl.lit(value).alias(name) for name in ("provider", "model") if (value := getattr(request, name))]
    timeline = load_timeline(db)
    # If only the provider or model changes, each call keeps the card of its timestamp.
    if request.card or request.text is not None or not overrides:
        timeline = Timeline.from_card(request.resolve_card(timeline))
    period, binder = Period.parse(request.start, request.end), QueryBinder(db)
    where = binder.build_filter_condition(request.where)
    if overrides:
        # The requested model and the reported cost belong to the original call.
        overrides += [pl.lit("").alias("requested_model"), pl.lit(None, MONEY).alias("reported_cost_usd")]
        where += "" if request.where.keys() & {"category", "category!"} else " AND category = 'model'"

    def run_comparison() -> Job[PriceComparison]:
        gaps = query_ingestion_gaps(db, period)
        columns, sums = {"label": _resolve_label(binder, request.by)}, _EMPTY_SUMS

        def price_window(window: ScanWindow) -> pl.DataFrame:
            events = comparison.query_stored_prices(binder, window, where, columns)
            return _sum_by_label(price_events(events.with_columns(overrides), timeline))

        windows = plan_scan_windows(db, period, where, binder.params, NARROW_ROW_FACTOR)
        for window_sums, progress in map_windows(price_window, windows):
            sums = _add_sums(sums, window_sums)
            yield progress
        return _build_comparison(request.by, sums, gaps)

    return run_comparison()


def sum_comparison_rows(rows: Sequence[PriceComparisonRow]) -> PriceComparisonSums:
    sums = {name: [sum(getattr(row, name) or 0 for row in rows)] for name in _SUM_DTYPES}
    outcome = _add_outcomes(pl.DataFrame(sums, dict(_SUM_DTYPES)), has_gaps=False)
    return PriceComparisonSums.model_validate(outcome.row(0, named=True))


def _add_outcomes(sums: pl.DataFrame, has_gaps: bool) -> pl.DataFrame:
    """`has_gaps` means that the period has records that were not stored, which makes every cost partial."""
    return sums.with_columns((pl.col(_PARTIAL_COLUMNS) > 0) | has_gaps, **_OUTCOME_EXPRESSIONS)


def _resolve_label(binder: QueryBinder, by: str) -> str:
    label = binder.resolve_dimension(by)
    PriceComparisonRow.check_dimensions([by])
    return label


def _sum_by_label(priced: pl.DataFrame) -> pl.DataFrame:
    measures = priced.lazy().filter(comparison.IS_SENT).select("label", **_COUNT_EXPRESSIONS, **_COST_EXPRESSIONS)
    return measures.group_by("label").sum().cast(_EMPTY_SUMS.schema).collect()


def _add_sums(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    return pl.concat([left, right]).group_by("label").sum()


def _build_comparison(by: str, sums: pl.DataFrame, gaps: IngestionGaps) -> PriceComparison:
    has_gaps = bool(gaps.reasons)
    total = _add_outcomes(sums.drop("label").sum(), has_gaps).row(0, named=True)
    rows = _add_outcomes(sums, has_gaps).sort(-pl.col("change_usd").abs(), "label")
    return PriceComparison.model_validate({"by": by, "rows": rows.rename({"label": by}).to_dicts(), "total": total})
