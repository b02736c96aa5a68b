"""`tokenbook doctor` on a server install: the producer's checks, and those of the ledger and the topic."""

import os
import time
from collections.abc import Generator, Iterator
from typing import Any, Literal

import tokenbook
from tokenbook import delivery
from tokenbook.commands import checks
from tokenbook.commands.checks import Finding
from tokenbook.settings import resolve_settings
from tokenbook_console.cli.client import ApiClient
from tokenbook_ledger.diagnostics.results import PipelineStatus, ProbeStatus, TopicStatus
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_cost, format_count
from tokenbook_ledger.health.evidence import STALE_AFTER
from tokenbook_ledger.health.results import HealthState
from tokenbook_ledger.rates.results import ListPriceImpact
from tokenbook_stream.kafka.topic import PARTITION_COUNT, REPLICA_COUNT, RETENTION_MS

_UNPRICED_HINT = (
    "Run `tokenbook rates update` for a new model. Otherwise add a rate, or an alias for a gateway, with `rates apply`;"
    " then `rates reprice --unpriced`."
)
_REPORT_TIMEOUT_SECONDS = 6
_RESULT_BY_STATE: frozendict[HealthState, Literal["ok", "warning", "failed"]] = frozendict(
    {"healthy": "ok", "degraded": "warning", "unknown": "warning", "failing": "failed"}
)
_DAY_MS = 86_400_000
_GAP_CAUSES = frozendict(
    expired="expired before a worker read them",
    topic_deleted="were unread when the topic was deleted",
    log_replaced="were unread when the partition's log was truncated or replaced",
)


def run_diagnostics(api: ApiClient, timeout_s: float) -> Iterator[Finding]:
    try:
        status = api.get(PipelineStatus, "/v1/status")
    except UserError as error:
        yield Finding("failed", "ledger", str(error))
    else:
        yield Finding("ok", "ledger", "The console and ClickHouse respond.")
        is_probe_stored = yield from _check_delivery_path(api, status, timeout_s)
        yield from _check_health(api, is_probe_stored, min(timeout_s, _REPORT_TIMEOUT_SECONDS))
        yield from _check_topic(api)
        yield from _report_status_warnings(status)
        yield from _check_list_prices(api)
    yield from checks.check_installed_packages()


def _check_delivery_path(api: ApiClient, status: PipelineStatus, timeout_s: float) -> Generator[Finding, None, bool]:
    """Return whether the probe was stored."""
    has_destination = os.environ.get("TOKENBOOK_KAFKA") or os.environ.get("TOKENBOOK_URL")
    options: dict[str, Any] = {} if has_destination else {"kafka": status.kafka, "topic": status.topic}
    try:
        settings = resolve_settings(**options)
        tokenbook.init(service="tokenbook-doctor", **options)
    except ValueError as error:
        yield Finding("failed", "settings", str(error))
        return False
    yield checks.check_journal(settings)
    probe_id = delivery.generate_id()
    yield (delivery_finding := checks.check_delivery(settings, probe_id, timeout_s))
    if delivery_finding.result != "ok":
        return False
    seen = f"last seen {status.worker_seen_at:%FT%TZ}" if status.worker_seen_at else "never seen"
    hint, path = f"A worker was {seen}, {status.lag_records:,} records behind.", f"/v1/probes/{probe_id}"
    yield (worker_finding := checks.check_worker(settings, lambda: api.get(ProbeStatus, path).arrived, timeout_s, hint))
    return worker_finding.result == "ok"


def _check_health(api: ApiClient, is_probe_stored: bool, timeout_s: float) -> Iterator[Finding]:
    """Wait up to `timeout_s` for a worker that has just started, and so has stored a probe but no progress yet."""
    deadline = time.monotonic() + timeout_s
    try:
        while True:
            health = api.get(PipelineStatus, "/v1/status").health
            may_be_starting = health.state == "failing" or (health.state, health.hop) == ("unknown", "worker")
            if not (is_probe_stored and may_be_starting) or time.monotonic() >= deadline:
                break
            time.sleep(0.5)
    except UserError as error:
        yield Finding("failed", "pipeline", str(error))
        return
    if health.state == "healthy" and not is_probe_stored:
        limit = f"but that evidence can be {STALE_AFTER.seconds} seconds old"
        yield Finding("warning", "pipeline", f"Unknown. The probe failed. No hop reports a problem, {limit}.")
        return
    yield Finding(_RESULT_BY_STATE[health.state], "pipeline", health.describe_state())
    for hop in health.hops:
        if hop.state != "healthy" and hop.hop != health.hop:
            yield Finding(_RESULT_BY_STATE[hop.state], f"pipeline.{hop.hop}", hop.describe_state())


def _check_topic(api: ApiClient) -> Iterator[Finding]:
    try:
        topic = api.get(TopicStatus, "/v1/status/topic")
    except UserError as error:
        yield Finding("warning", "topic", str(error))
        return
    yield _check_retention(topic)
    if topic.partition_count == 1:
        yield Finding("warning", "partitions", f"1 partition: only one worker can read. Raise it to {PARTITION_COUNT}.")
    else:
        yield Finding("ok", "partitions", f"{topic.partition_count} partitions.")
    replicas = f"{format_count(topic.replica_count, 'replica')} on {format_count(topic.broker_count, 'broker')}."
    if topic.replica_count < (expected := min(topic.broker_count, REPLICA_COUNT)):
        yield Finding("warning", "replication", f"{replicas} A broker failure can lose events. Raise it to {expected}.")
    else:
        yield Finding("ok", "replication", replicas)


def _check_retention(topic: TopicStatus) -> Finding:
    if topic.retention_ms is None:
        return Finding("warning", "retention", "Unknown. Allow the console's Kafka user DescribeConfigs on the topic.")
    problems = []
    duration = f"{topic.retention_ms / _DAY_MS:.3g} days" if topic.retention_ms >= 0 else "Unlimited"
    if 0 <= topic.retention_ms < RETENTION_MS:
        problems.append(f"A longer worker outage, or an older backup, loses events. Set retention.ms={RETENTION_MS}.")
    if (topic.retention_bytes or 0) > 0:
        problems.append(f"retention.bytes={topic.retention_bytes} can delete records sooner. Set it to -1.")
    if "compact" in (topic.cleanup_policy or ""):
        problems.append("Compaction can delete the most complete copy of an event. Set cleanup.policy=delete.")
    return Finding("warning" if problems else "ok", "retention", " ".join([f"{duration}.", *problems]))


def _check_list_prices(api: ApiClient) -> Iterator[Finding]:
    try:
        impact = api.get(ListPriceImpact, "/v1/rates/impact")
    except UserError as error:
        yield Finding("warning", "list prices", f"They could not be checked: {error}")
        return
    if impact.notes:
        yield Finding("warning" if impact.needs_action else "ok", "list prices", " ".join(impact.notes))


def _report_status_warnings(status: PipelineStatus) -> Iterator[Finding]:
    for gap in status.offset_gaps:
        count = "An unknown number of records" if gap.record_count is None else format_count(gap.record_count, "record")
        loss = f"{count} of {gap.topic} partition {gap.partition} {_GAP_CAUSES[gap.reason]}."
        effect = f"Totals from {gap.start:%F %R} to {gap.end:%F %R} UTC are partial."
        yield Finding("warning", "offset gap", f"{loss} {effect}")
    period = f"in {status.days} days"
    for revision in status.unfinished_corrections:
        hint = "A running worker finishes it, and so does `tokenbook corrections resume`."
        yield Finding("warning", "corrections", f"Retag or erasure {revision} is unfinished. {hint}")
    if status.dead_letters:
        yield Finding("warning", "dead letters", f"{status.dead_letters:,} open. See `tokenbook dead-letters`.")
    if status.dropped_events:
        yield Finding("warning", "drops", f"Producers dropped {format_count(status.dropped_events, 'event')} {period}.")
    for unpriced in status.unpriced:
        calls = f"{unpriced.provider} {unpriced.model}: {format_count(unpriced.calls, 'call')} {period}."
        yield Finding("warning", "unpriced", f"{calls} {_UNPRICED_HINT}")
    for row in status.untagged:
        source = f"{row.service or 'an unnamed service'}, {row.provider} {row.model}"
        cost = format_cost(row.cost_usd, row.cost_is_partial)
        spend = f"{cost} in {format_count(row.attempts, 'call')} without a tenant {period}."
        yield Finding("warning", "untagged", f"{source}: {spend} Use tokenbook.tags(tenant=...).")
