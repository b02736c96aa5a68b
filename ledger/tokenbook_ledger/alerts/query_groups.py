"""Groups the rules that can share queries, and schedules the measurements of each group."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from math import inf

from tokenbook_ledger.alerts.builtin import add_builtin_rules
from tokenbook_ledger.alerts.cell_cache import CellCache
from tokenbook_ledger.alerts.cell_sources import METRICS, MINUTES, SCOPE_MINUTES
from tokenbook_ledger.alerts.measures import events, pipeline, reconciliation
from tokenbook_ledger.alerts.measures.measurement import EvaluationContext, Measurement
from tokenbook_ledger.alerts.measures.runs import RunMeasurer
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import EVENT_MEASURES, GAP_MEASURES, PIPELINE_MEASURES, RUN_MEASURES, Rule, RuleSet

_MAX_SHORT_LOOKBACK = timedelta(hours=2)
_MAX_SHARED_LOOKBACK = timedelta(days=2)
_MAX_COOLDOWN_SECONDS = 40


type _MeasureFunction = Callable[[Sequence[Rule], Database, EvaluationContext], Iterator[Measurement]]


@dataclass
class QueryGroup:
    entries: Sequence[Rule]
    measure: _MeasureFunction
    idle_seconds: float
    """The interval between measurements while no event arrives. A window slides even without new events."""
    busy_seconds: float = inf
    """The interval while events arrive. It limits the share of a core for a query whose cost is mostly fixed."""
    burst_write_count: float = inf
    """This many writes end the interval early."""
    cooldown_factor: float = 20
    """The pause after a measurement, as a multiple of its duration. It limits the group's share of a core."""
    is_urgent: bool = False
    """If true, the cost of a measurement is small and bounded, and no other group may delay it."""
    measured_at: float = -inf
    cooldown_until: float = -inf
    write_count: int = -1
    error_message: str | None = None

    def is_due(self, now: float, write_count: int) -> bool:
        interval_seconds = min(self.idle_seconds, inf if write_count == self.write_count else self.busy_seconds)
        is_burst = write_count - self.write_count >= self.burst_write_count
        return now >= self.cooldown_until and (is_burst or now - self.measured_at >= interval_seconds)

    def record_measurement(self, now: float, elapsed_seconds: float, write_count: int) -> None:
        self.measured_at, self.write_count = now, write_count
        self.cooldown_until = now + elapsed_seconds + min(elapsed_seconds * self.cooldown_factor, _MAX_COOLDOWN_SECONDS)


def build_query_groups(rule_set: RuleSet, slices: SliceCache) -> list[QueryGroup]:
    """Return the groups in evaluation order: short windows come first."""
    rules = add_builtin_rules(rule_set)
    pipeline_rules = [rule for rule in rules if rule.measure in PIPELINE_MEASURES]
    gap_rules = [rule for rule in rules if rule.measure in GAP_MEASURES]
    groups = [
        *_iter_event_groups([rule for rule in rules if rule.measure in EVENT_MEASURES], slices),
        QueryGroup(pipeline_rules, pipeline.PipelineMeasurer().measure_rules, idle_seconds=5, is_urgent=True),
        QueryGroup(gap_rules, reconciliation.GapMeasurer().measure_rules, idle_seconds=60),
    ]
    return [group for group in groups if group.entries]


def _iter_event_groups(rules: Sequence[Rule], slices: SliceCache) -> Iterator[QueryGroup]:
    """The rules with few cells share one group. Any other query may be slow or fail, so it has a group of its own."""
    shared_rules, rules_by_query = [], defaultdict(list)
    for rule in rules:
        query, is_long = events.build_cell_query([rule], [0]), rule.lookback > _MAX_SHORT_LOOKBACK
        is_tenant_rule = MINUTES in query.rollups and set(rule.fields) <= SCOPE_MINUTES.fields
        is_cached = is_tenant_rule or METRICS in query.rollups
        # If a label overflows `usage_metrics`, a long window must not fall back to raw events in the shared group.
        is_bounded = METRICS in query.rollups and (not rule.fields or MINUTES in query.rollups)
        if is_cached and (not is_long or (is_bounded and rule.lookback <= _MAX_SHARED_LOOKBACK)):
            shared_rules.append(rule)
        else:
            source = (is_cached, tuple(rollup.view for rollup in query.rollups), query.latency_column or "")
            rules_by_query[is_long, rule.measure in RUN_MEASURES, *source, rule.fields].append(rule)
    if shared_rules:
        shared_group = _build_event_group(shared_rules, _create_cached_measure(slices), is_slow=False)
        yield replace(shared_group, is_urgent=True, cooldown_factor=0.5)
    for (is_long, is_per_run, is_cached, *_), group in sorted(rules_by_query.items(), key=lambda item: item[0]):
        if is_per_run:
            yield _build_event_group(group, RunMeasurer().measure_rules, is_slow=True)
        else:
            yield _build_event_group(
                group, _create_cached_measure(slices) if is_cached else events.measure_event_rules, is_long
            )


def _build_event_group(rules: Sequence[Rule], measure: _MeasureFunction, is_slow: bool) -> QueryGroup:
    shortest_window_seconds = min(rule.window or _MAX_SHORT_LOOKBACK for rule in rules).total_seconds()
    idle_seconds = min(max(shortest_window_seconds / 10, 1), 30)
    if is_slow:
        return QueryGroup(rules, measure, idle_seconds, busy_seconds=20)
    # The worker writes about once a second, and several times a second in a burst or under heavy traffic.
    return QueryGroup(rules, measure, idle_seconds, busy_seconds=2.8, burst_write_count=4, cooldown_factor=2)


def _create_cached_measure(slices: SliceCache) -> _MeasureFunction:
    return partial(events.measure_cached_rules, CellCache(slices))
