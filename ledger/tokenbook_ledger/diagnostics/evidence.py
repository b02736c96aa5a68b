"""Loads the evidence of the health model, which the Pipeline page, `/v1/status` and `doctor` share."""

from dataclasses import replace
from datetime import UTC, datetime

from tokenbook_ledger.alerts.listing import query_channel_statuses
from tokenbook_ledger.alerts.store import load_evaluation_status
from tokenbook_ledger.health.assessment import HOP_BY_MEASURE
from tokenbook_ledger.health.evidence import LOSS_WINDOW, ChannelBacklog, Evidence, FiringAlert, load_ingestion_evidence
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.offsets import load_detected_gaps
from tokenbook_schemas.rules import RuleSet

_COUNTS_SQL = """
SELECT (SELECT count() FROM dead_letters) AS dead_letter_count,
    (SELECT sum(count) FROM drop_notices FINAL WHERE until >= {since:DateTime64(6, 'UTC')}) AS dropped_event_count
"""
# An alert with labels, such as `no_data` for one feature, is about traffic. A late alert is about the past.
_FIRING_ALERTS_SQL = """
SELECT rule, JSONExtractString(body, 'measure') AS measure FROM active_alerts
WHERE measure IN {measures:Array(String)} AND JSONLength(body, 'labels') = 0 AND JSONType(body, 'late') != 'Object'
ORDER BY rule
"""


def load_evidence(db: Database, rules: RuleSet) -> Evidence:
    """Return what the ledger has stored. A console adds its own observations."""
    now = datetime.now(UTC)
    since = now - LOSS_WINDOW
    (counts,) = db.query_rows(_COUNTS_SQL, {"since": since})
    evaluation = load_evaluation_status(db)
    alert_rows = db.query_rows(_FIRING_ALERTS_SQL, {"measures": list(HOP_BY_MEASURE)})
    channels = query_channel_statuses(db, rules) if rules.channel else []
    ingestion = replace(load_ingestion_evidence(db, now), offset_gap_count=len(load_detected_gaps(db, since)))
    return Evidence(
        **vars(ingestion),
        **counts,
        firing_alerts=[FiringAlert(**row) for row in alert_rows],
        evaluated_at=evaluation.evaluated_at,
        evaluation_problems=evaluation.problems,
        channels=[ChannelBacklog(channel.name, channel.pending, channel.last_error) for channel in channels],
    )
