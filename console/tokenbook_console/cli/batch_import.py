"""Sends the usage in a batch result file to the ledger. The text of the responses is not sent."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenbook
from tokenbook import attribution
from tokenbook.dialects.batches import parse_result_events
from tokenbook_console.cli.client import ApiClient
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.ingestion.results import IngestResult
from tokenbook_ledger.periods import parse_timestamp
from tokenbook_ledger.serialization import serialize_json

_FLUSH_THRESHOLD_BYTES = 4 * 1024 * 1024


def import_results(
    api: ApiClient, file: Path, batch_id: str | None, provider: str | None, tags: Sequence[str], timestamp: str | None
) -> int:
    """Return the event count. The file is read twice, so that an invalid line fails before any event is sent."""
    if malformed := [tag for tag in tags if "=" not in tag]:
        raise UserError(f"--tag takes KEY=VALUE, not {malformed[0]!r}.")
    with tokenbook.tags(**dict(tag.split("=", 1) for tag in tags)):
        overrides = attribution.get_current_labels() | ({"ts": parse_timestamp(timestamp)} if timestamp else {})
    count = sum(1 for _ in _read_result_events(file, batch_id, provider))
    if not count:
        raise UserError(f"{file} contains no batch results.")
    body = bytearray()
    for event_number, event in enumerate(_read_result_events(file, batch_id, provider), 1):
        body += f"{serialize_json(event | overrides)}\n".encode()
        if len(body) > _FLUSH_THRESHOLD_BYTES or event_number == count:
            api.post(IngestResult, "/v1/events", content=bytes(body))
            body.clear()
    return count


def _read_result_events(file: Path, batch_id: str | None, provider: str | None) -> Iterator[dict[str, Any]]:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            yield from parse_result_events(map(str.encode, lines), provider=provider, job_id=batch_id)
    except ValueError as error:
        raise UserError(f"{file}: {error}") from error
