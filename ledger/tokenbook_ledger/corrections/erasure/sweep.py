"""The steps of an erasure. Each is idempotent and needs only the hash of the id, so any process can repeat them."""

from collections.abc import Iterator, Sequence

from tokenbook_ledger.corrections.erasure import documents, events, records
from tokenbook_ledger.corrections.erasure.silences import erase_silences
from tokenbook_ledger.corrections.erasure.span_nodes import erase_span_nodes
from tokenbook_ledger.ingestion.corrections.progress import is_run_interrupted, save_progress
from tokenbook_ledger.ingestion.corrections.timeline import Correction, CorrectionTimeline
from tokenbook_ledger.pricing.timeline import query_server_time
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.scan import ScanProgress


def apply_erasures(
    db: Database, timeline: CorrectionTimeline, erasures: Sequence[Correction]
) -> Iterator[ScanProgress]:
    """Run `erasures`, which are entries of `timeline`, in one pass over each table."""
    revisions, selected = [erasure.revision for erasure in erasures], CorrectionTimeline(erasures, timeline.hash_key)
    was_interrupted, started_at = is_run_interrupted(db, revisions), query_server_time(db)
    save_progress(db, revisions, started_at=started_at)
    if user_ids := events.find_user_ids(db, selected):
        yield from events.erase_events(db, timeline, selected, user_ids)
    if was_interrupted:
        events.invalidate_erased_minutes(db)
    events.clear_outranked_versions(db, selected, user_ids)
    events.clear_feed_entries(db, selected)
    events.delete_outdated_seals(db, selected)
    erase_span_nodes(db, selected)
    records.erase_dead_letters(db, selected)
    records.erase_budgets(db, selected)
    documents.erase_alerts(db, selected)
    erase_silences(db, selected)
    documents.erase_rule_sets(db, selected)
    documents.erase_retag_conditions(db, timeline, selected)
    save_progress(db, revisions, checked_at=started_at)
