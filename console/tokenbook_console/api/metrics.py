"""The Prometheus exposition. Every value is read from the ledger, so a replay or a second worker cannot inflate it.

Totals are gauges, because re-pricing, or reported usage that replaces an estimate, can lower them. Prometheus would
treat a decreasing counter as a reset, and count its whole value again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl
from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from tokenbook_console.api.context import Caches, LedgerCaches, MonitoringDb, Reader
from tokenbook_ledger.alerts.listing import query_channel_statuses
from tokenbook_ledger.alerts.store import count_active_alerts, load_evaluation_status
from tokenbook_ledger.reporting.totals import BREAKDOWNS, TotalsCache, query_loss_totals
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.progress import load_freshness
from tokenbook_schemas.rules import SEVERITIES, RuleSet

router = APIRouter(tags=["alerts"])

_USAGE_METRIC_HELP = frozendict(
    calls="Call attempts",
    error_calls="Attempts that failed",
    cancelled_calls="Attempts that the caller cancelled",
    refused_calls="Calls that a budget or a limit refused, which are not attempts",
    untagged_calls="Attempts without a tenant",
    unpriced_calls="Events without a price, which add nothing to the cost",
    approximate_calls="Events priced with a fallback rate",
    missing_usage_calls="Events whose usage was not reported",
    partial_usage_calls="Events whose usage was partially reported",
    billed_input_tokens="Reported input tokens, including cache reads and writes",
    billed_cache_read_tokens="Reported input tokens read from a cache",
    billed_cache_write_tokens="Reported input tokens written to a cache",
    billed_output_tokens="Reported output tokens, including reasoning",
    billed_reasoning_tokens="Reported reasoning tokens",
    billed_cost_usd="Cost in US dollars of the usage that providers reported",
    estimated_input_tokens="Estimated input tokens that were not reported",
    estimated_output_tokens="Estimated output tokens that were not reported",
    estimated_cost_usd="Estimated cost in US dollars of unreported usage, separate from the billed cost",
    timed_calls="Attempts with a recorded latency",
    latency_seconds="Total latency of the timed attempts",
)
_METRICS_OF_EVERY_BREAKDOWN = (
    *("calls", "error_calls", "cancelled_calls", "refused_calls"),
    *("billed_input_tokens", "billed_output_tokens", "billed_cost_usd", "estimated_cost_usd"),
)


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(db: MonitoringDb, _: Reader, caches: Caches) -> PlainTextResponse:
    """Metrics in the Prometheus text format. All consoles return the same values, so scrape only one."""
    return PlainTextResponse(generate_latest(LedgerCollector(db, caches)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass
class LedgerCollector(Collector):
    db: Database
    caches: LedgerCaches

    def collect(self) -> Iterator[Metric]:
        pipeline_metrics = list(_collect_pipeline_metrics(self.db))  # first, so that the totals are at least as recent
        yield from _collect_usage_metrics(self.caches.totals)
        yield from pipeline_metrics
        yield from _collect_alert_metrics(self.db, self.caches.rule_sets.load_rules())


def _collect_usage_metrics(totals: TotalsCache) -> Iterator[Metric]:
    for breakdown, rows in totals.read_totals().items():
        labels = BREAKDOWNS[breakdown]
        prefix = "" if breakdown == "model" else f"{breakdown}_"
        rows = rows.with_columns(latency_seconds=pl.col("latency_ms_sum") / 1000)
        for name in _METRICS_OF_EVERY_BREAKDOWN if prefix else _USAGE_METRIC_HELP:
            help_text = f"{_USAGE_METRIC_HELP[name]}, over all time."
            family = GaugeMetricFamily(f"tokenbook_{prefix}{name}", help_text, labels=labels)
            for *label_values, amount in rows.select(*labels, name).iter_rows():
                family.add_metric(label_values, float(amount))
            yield family


def _collect_pipeline_metrics(db: Database) -> Iterator[Metric]:
    freshness, losses = load_freshness(db), query_loss_totals(db)
    yield _build_time_gauge("data_through", "Every record produced before this time is stored", freshness.data_through)
    yield _build_time_gauge("worker_seen", "When a worker last reported its progress", freshness.worker_seen_at)
    if freshness.data_through:
        lag_seconds = max((datetime.now(UTC) - freshness.data_through).total_seconds(), 0)
        yield _build_gauge("pipeline_lag_seconds", "The ledger's lag, which grows while no worker runs", lag_seconds)
    yield _build_gauge("pipeline_lag_records", "Unread records at a worker's last report", freshness.lag_records)
    yield _build_gauge("dead_letters", "Rejected records not yet replayed or discarded", losses.dead_letter_count)
    yield _build_gauge("dropped_events", "Events dropped by full journals, over all time", losses.dropped_event_count)
    yield _build_gauge("offset_gaps", "Offset ranges that Kafka deleted unread, over all time", losses.offset_gap_count)
    yield _build_gauge("lost_records", "Records in the offset gaps whose size is known", losses.lost_record_count)


def _collect_alert_metrics(db: Database, rules: RuleSet) -> Iterator[Metric]:
    evaluated_at, problems = load_evaluation_status(db)
    yield _build_time_gauge("rules_evaluated", "When a worker last reported an evaluation of the rules", evaluated_at)
    yield _build_gauge("rule_problems", "Errors in a rejected edit, and groups of rules that fail", len(problems))
    alert_counts = count_active_alerts(db)
    firing = GaugeMetricFamily("tokenbook_alerts_firing", "Alerts that have not resolved.", labels=["severity"])
    for severity in SEVERITIES:
        firing.add_metric([severity], alert_counts[severity])
    yield firing
    help_text = "Deliveries that are pending or failed permanently."
    deliveries = GaugeMetricFamily("tokenbook_alert_deliveries", help_text, labels=["channel", "status"])
    for channel in query_channel_statuses(db, rules):
        deliveries.add_metric([channel.name, "pending"], channel.pending)
        deliveries.add_metric([channel.name, "failed"], channel.failed)
    yield deliveries


def _build_gauge(name: str, help_text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tokenbook_{name}", f"{help_text}.", value=value)


def _build_time_gauge(name: str, help_text: str, time: datetime | None) -> Metric:
    return _build_gauge(f"{name}_timestamp_seconds", f"{help_text}; 0 for never", time.timestamp() if time else 0)
