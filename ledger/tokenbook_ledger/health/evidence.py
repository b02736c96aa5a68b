"""The observations from which health is assessed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from tokenbook_ledger.formatting import format_timespan
from tokenbook_ledger.health.results import RefusalCount
from tokenbook_ledger.health.worker_reports import WorkerReport, load_worker_reports
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.progress import Freshness, load_freshness

STALE_AFTER = timedelta(seconds=30)
"""A running worker records its progress, or reports a problem, at least every 10 seconds."""
STALLED_AFTER = timedelta(seconds=60)
"""The lag at which the worker is failing, and at which the built-in stall alert fires."""
LOSS_WINDOW = timedelta(days=1)


class KafkaCheck(NamedTuple):
    """The result of a console's own request for the topic's metadata."""

    servers: str
    error: str | None = None
    failing_since: datetime | None = None
    is_topic_missing: bool = False
    is_pending: bool = False
    """Kafka has not responded yet, and the request has not timed out."""


class ChannelBacklog(NamedTuple):
    name: str
    pending: int
    last_error: str


class FiringAlert(NamedTuple):
    rule: str
    measure: str


@dataclass(frozen=True, kw_only=True)
class IngestionEvidence:
    """The evidence about Kafka, the worker, ClickHouse and its disk."""

    now: datetime
    freshness: Freshness | None = None
    """None if the ledger cannot be read."""
    ledger_error: str | None = None
    """Why the ledger cannot be read. It contains no query, row or address."""
    reports: Sequence[WorkerReport] = ()
    """The latest report of each worker, of any age."""
    kafka_check: KafkaCheck | None = None
    disk_problem: str | None = None
    """Set if the disk of the console's data directory is full."""
    clickhouse_free_bytes: int | None = None
    offset_gap_count: int = 0
    """In `LOSS_WINDOW`."""

    @property
    def running_reports(self) -> list[WorkerReport]:
        return [report for report in self.reports if not report.is_stopped and self.now - report.at <= STALE_AFTER]

    @property
    def is_progress_fresh(self) -> bool:
        seen_at = self.freshness and self.freshness.worker_seen_at
        return bool(seen_at and self.now - seen_at <= STALE_AFTER)

    def format_age(self, timestamp: datetime) -> str:
        return format_timespan(self.now - timestamp)


def load_ingestion_evidence(db: Database, now: datetime) -> IngestionEvidence:
    """Run three small queries. A server whose disk is full cannot store a report, so its free space is read too."""
    free_bytes = db.query_value("SELECT filesystemAvailable()")
    reports, freshness = load_worker_reports(db), load_freshness(db)
    return IngestionEvidence(now=now, freshness=freshness, reports=reports, clickhouse_free_bytes=free_bytes)


@dataclass(frozen=True, kw_only=True)
class Evidence(IngestionEvidence):
    dead_letter_count: int = 0
    dropped_event_count: int = 0
    """In `LOSS_WINDOW`."""
    refusals: Sequence[RefusalCount] = ()
    """Latest first."""
    firing_alerts: Sequence[FiringAlert] = ()
    evaluated_at: datetime | None = None
    evaluation_problems: Sequence[str] = ()
    channels: Sequence[ChannelBacklog] = ()
