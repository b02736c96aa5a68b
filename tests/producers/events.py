"""Builds events, and deduplicates delivered records."""

from tokenbook import delivery
from tokenbook_schemas.notices import Probe
from tokenbook_schemas.records import parse_record


def make_event(**fields):
    required = {"provider": "openai", "model": "gpt-4o", "status": "ok"}
    return {"event_id": delivery.generate_id(), "ts": delivery.format_current_time(), **required, **fields}


def deduplicate_records(raw_records):
    """Keep one record per id, as the ledger does; a placeholder is kept only if it is the id's only record."""
    records = [record for record in map(parse_record, raw_records) if not isinstance(record, Probe)]
    records.sort(key=lambda record: getattr(record, "error_type", None) != "process_died")
    return list({record.event_id: record for record in records}.values())
