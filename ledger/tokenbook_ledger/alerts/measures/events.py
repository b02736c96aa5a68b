"""Measures of usage events. Values are pure functions of cells, so a backtest computes what the worker would have."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

import polars as pl

from tokenbook_ledger.alerts.cell_cache import CellCache
from tokenbook_ledger.alerts.cells import CellQuery, filter_cells, merge_filters, slice_cells, to_epoch_ms, to_ms
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures.measurement import EvaluationContext, Measurement, aggregate_values, compute_ratio
from tokenbook_ledger.alerts.run_candidates import RunCandidateCache
from tokenbook_ledger.alerts.windows import get_window_start
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_schemas.rules import LATENCY_MEASURES, RUN_MEASURES, SUM_MEASURES, Rule

MIN_BASELINE_USD = 0.01  # the baseline of a group without history, so that a new tenant can also fire an alert
_CELLS_PER_BATCH = 500_000


@dataclass(frozen=True)
class EventMeasure:
    """The columns of `CellQuery` that a measure is computed from."""

    amount: str
    denominator: str | None = None
    volume: str = "calls"  # compared with `min_calls`
    rank_by: str | None = None  # ranks an alert's drivers; defaults to `amount`
    latency_column: str | None = None
    quantile: float = 0

    @property
    def columns(self) -> set[str]:
        return {self.amount, self.denominator or self.amount, self.volume, "billed_cost_usd"}


def _build_latency_measure(name: str) -> EventMeasure:
    kind, percentile, _ = name.split("_")
    quantile = int(percentile.removeprefix("p")) / 100
    return EventMeasure("calls", rank_by=f"{kind}_ms_sum", latency_column=f"{kind}_ms", quantile=quantile)


MEASURES = frozendict(
    {name: EventMeasure(name) for name in SUM_MEASURES}
    | {name: _build_latency_measure(name) for name in LATENCY_MEASURES}
    | {
        f"{segment}_share": EventMeasure(f"estimated_{segment}_tokens", "sampled_tokens", volume="sampled_calls")
        for segment in ("system", "tools", "history", "chunk")
    },
    refused_calls=EventMeasure("refused_calls", volume="refused_calls"),
    error_rate=EventMeasure("error_calls", "calls"),
    cancelled_share=EventMeasure("cancelled_calls", "calls"),
    cancelled_cost_share=EventMeasure("cancelled_cost_usd", "billed_cost_usd"),
    estimated_cancelled_cost_share=EventMeasure("estimated_cancelled_cost_usd", "estimated_total_cost_usd"),
    cache_hit_rate=EventMeasure("billed_cache_read_tokens", "billed_input_tokens", rank_by="uncached_input_tokens"),
    unpriced_share=EventMeasure("unpriced_calls", "calls"),
    untagged_share=EventMeasure("untagged_calls", "calls"),
    missing_usage_share=EventMeasure("missing_usage_calls", "calls"),
    spend_vs_baseline=EventMeasure("billed_cost_usd"),
    no_data=EventMeasure("calls"),
    run_cost_usd=EventMeasure("billed_cost_usd"),
    run_calls=EventMeasure("calls"),
)


def measure_event_rules(
    rules: Sequence[Rule], db: Database, context: EvaluationContext, run_cache: RunCandidateCache | None = None
) -> Iterator[Measurement]:
    """`rules` must meet the conditions of `build_cell_query`."""
    end_ms = to_epoch_ms(context.now)
    cells = build_cell_query(rules, [end_ms]).fetch_cells(db, run_cache)
    return _iter_measurements(rules, cells, end_ms, load_ledger_start_ms(db, rules))


def measure_cached_rules(
    cache: CellCache, rules: Sequence[Rule], db: Database, context: EvaluationContext
) -> Iterator[Measurement]:
    """`rules` share one scan of the recent events, and may have different `fields`. Each must have a rollup."""
    rules_by_fields = defaultdict(list)
    for rule in rules:
        rules_by_fields[rule.fields].append(rule)
    end_ms, ledger_start_ms = to_epoch_ms(context.now), load_ledger_start_ms(db, rules)
    queries = [build_cell_query(group, [end_ms]) for group in rules_by_fields.values()]
    for group, cells in zip(rules_by_fields.values(), cache.fetch_cells(db, queries, end_ms), strict=True):
        yield from _iter_measurements(group, cells, end_ms, ledger_start_ms)


def build_cell_query(rules: Sequence[Rule], ends_ms: Collection[int]) -> CellQuery:
    """Return the query for the windows that end at `ends_ms`.

    `rules` must have the same `fields` and latency column, and all or none must measure a run.
    """
    lengths_ms = {0, *(to_ms(length) for rule in rules for length in (rule.window, rule.lookback))}
    boundaries_ms = sorted({get_window_start(end_ms, length_ms) for end_ms in ends_ms for length_ms in lengths_ms})
    columns = {name for rule in rules for name in MEASURES[rule.measure].columns}
    filters, latency_column = merge_filters([rule.where for rule in rules]), MEASURES[rules[0].measure].latency_column
    return CellQuery(rules[0].fields, columns, boundaries_ms, filters, latency_column, find_run_thresholds(rules))


def _iter_measurements(
    rules: Sequence[Rule], cells: pl.DataFrame, end_ms: int, ledger_start_ms: int
) -> Iterator[Measurement]:
    for rule in rules:
        values = compute_rule_values(rule, filter_cells(cells, rule.where, rule.unless), end_ms, ledger_start_ms)
        yield Measurement(AlertCondition.from_rule(rule), values)


def find_run_thresholds(rules: Sequence[Rule]) -> dict[str, Decimal]:
    """Return `CellQuery.run_thresholds`. No sum is negative, so a run below all of them breaches none of `rules`."""
    thresholds: dict[str, Decimal] = {}
    for rule in rules:
        if rule.measure in RUN_MEASURES:
            column, lowest = MEASURES[rule.measure].amount, min(rule.above.values())
            thresholds[column] = min(lowest, thresholds.get(column, lowest))
    return thresholds


def load_ledger_start_ms(db: Database, rules: Sequence[Rule]) -> int:
    """`spend_vs_baseline` must not count the time before the first event as zero spend. Return 0 if no rule uses it."""
    if all(rule.measure != "spend_vs_baseline" for rule in rules):
        return 0
    return to_epoch_ms(db.query_rows("SELECT min(ts) AS start FROM usage_raw", None, SINGLE_THREAD)[0]["start"])


def compute_rule_values(rule: Rule, cells: pl.DataFrame, end_ms: int, ledger_start_ms: int) -> pl.DataFrame:
    """Return `Measurement.values` for the window that ends at `end_ms`. `cells` must already be filtered."""
    cells = slice_cells(cells, get_window_start(end_ms, to_ms(rule.lookback)), end_ms)
    if cells.is_empty() and (rule.group_by or rule.measure not in SUM_MEASURES):
        return pl.DataFrame()
    return _compute_group_values(rule, cells, rule.group_keys, pl.lit(end_ms, pl.Int64), ledger_start_ms)


def iter_window_values(rule: Rule, cells: pl.DataFrame, ends_ms: range, ledger_start_ms: int) -> Iterator[pl.DataFrame]:
    """Yield the values of many windows in batches, each row with its `end_ms`. A window without cells has no rows."""
    ends = pl.Series(ends_ms, dtype=pl.Int64)
    start_index = cells["bucket_ms"].search_sorted(get_window_start(ends, to_ms(rule.lookback)), side="left")
    end_index = cells["bucket_ms"].search_sorted(ends, side="left")
    windows = pl.DataFrame({"end_ms": ends, "start_index": start_index, "end_index": end_index})
    windows = windows.filter(pl.col("start_index") < pl.col("end_index"))
    batch_index = (pl.col("end_index") - pl.col("start_index")).cast(pl.Int64).cum_sum() // _CELLS_PER_BATCH
    keys = ["end_ms", *rule.group_keys]
    for batch in windows.with_columns(batch_index=batch_index).partition_by("batch_index"):
        indexes = batch.select("end_ms", cell_index=pl.int_ranges("start_index", "end_index")).explode("cell_index")
        window_cells = cells[indexes["cell_index"]].with_columns(indexes["end_ms"])
        yield _compute_group_values(rule, window_cells, keys, pl.col("end_ms").first(), ledger_start_ms)


def _compute_group_values(
    rule: Rule, cells: pl.DataFrame, keys: Sequence[str], end_ms: pl.Expr, ledger_start_ms: int
) -> pl.DataFrame:
    measure, window_ms = MEASURES[rule.measure], to_ms(rule.window)
    start_ms = get_window_start(end_ms, window_ms)
    in_window = pl.col("bucket_ms") >= start_ms

    def sum_column(name: str, predicate: pl.Expr = in_window) -> pl.Expr:
        return (pl.col(name).filter(predicate) if rule.baseline else pl.col(name)).sum()

    value = sum_column(measure.amount)
    calls, cost = sum_column(measure.volume), sum_column("billed_cost_usd")
    if measure.latency_column:
        cells = cells.sort("rounded_ms")
        reaches_quantile = pl.col("calls").cum_sum() >= (pl.col("calls").sum() * measure.quantile).round(6)
        value = pl.col("rounded_ms").filter(reaches_quantile).first()
    elif measure.denominator:
        value = compute_ratio(value, sum_column(measure.denominator))
    elif rule.measure == "spend_vs_baseline":
        baseline_ms = start_ms - get_window_start(end_ms, to_ms(rule.lookback)).clip(ledger_start_ms)
        mean_spend = sum_column(measure.amount, ~in_window).cast(pl.Float64) * (end_ms - start_ms) / baseline_ms
        ratio = (value.cast(pl.Float64) / mean_spend.clip(MIN_BASELINE_USD)).round(9)
        value = pl.when(start_ms - ledger_start_ms >= window_ms).then(ratio)
    if rule.measure == "no_data" or (rule.baseline and rule.below):
        calls, cost = sum_column("calls", ~in_window), sum_column("billed_cost_usd", ~in_window)
    has_min_volume = calls >= max(rule.min_calls, rule.measure == "no_data")
    if rule.min_usd:
        has_min_volume &= cost >= rule.min_usd
    return aggregate_values(cells, keys, value, has_min_volume)
