"""Accepts events over HTTP, for producers without access to Kafka."""

import codecs
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from tokenbook_console.api.bodies import MAX_BODY_BYTES, read_body
from tokenbook_console.api.context import AppServices, Ingester, Services
from tokenbook_console.api.errors import build_error_response, describe_errors
from tokenbook_console.api.openapi import describe_lines_body
from tokenbook_console.api.refusals import set_refusal_cause
from tokenbook_console.api.results import InvalidLines
from tokenbook_ledger.ingestion.copy_check import check_copies
from tokenbook_ledger.ingestion.decode import MAX_CLOCK_SKEW, decode_records
from tokenbook_ledger.ingestion.results import IngestResult, LineError
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.event import UsageEvent
from tokenbook_schemas.limits import MAX_RECORD_BYTES
from tokenbook_schemas.records import InvalidRecord

router = APIRouter(tags=["ingest"])

MAX_LINES = 150_000
_MAX_REPORTED_ERRORS = 20
_BODY_DESCRIPTION = (
    f"One event on each line, of at most {MAX_RECORD_BYTES // 2**10} KiB. The body may have {MAX_LINES:,} lines and"
    f" {MAX_BODY_BYTES // 2**20} MiB, and may be sent with `Content-Encoding: gzip`."
)


@router.post(
    "/v1/events",
    response_model=IngestResult,
    response_description="Kafka acknowledged every line.",
    responses=describe_errors({413: "The body is too large.", 415: "Unknown encoding.", 503: "Kafka failed. Retry."})
    | {422: {"model": InvalidLines, "description": "A line is not a valid event. Nothing was stored."}},
    openapi_extra=describe_lines_body("application/x-ndjson", UsageEvent, _BODY_DESCRIPTION),
)
async def post_events(
    request: Request, _: Ingester, services: AppServices, invalid: Literal["refuse", "dead_letter"] = "refuse"
) -> IngestResult | Response:
    """Accepts events as JSON Lines, and returns 200 once Kafka has acknowledged all of them. Retrying is safe.

    An invalid line rejects the whole body with 422. With `invalid=dead_letter`, it becomes a dead letter instead.
    An unknown field that looks like usage or cost also gives 422, or a partial event with `invalid=dead_letter`.
    A line that changes a stored event is invalid, unless it has a higher `event_revision`.
    """
    return await run_in_threadpool(_publish_lines, request, services, await read_body(request), invalid == "refuse")


@router.get("/v1/events/schema")
def get_event_schema() -> dict[str, Any]:
    """The JSON Schema of one event."""
    return UsageEvent.model_json_schema()


def _publish_lines(request: Request, services: Services, body: bytes, should_validate: bool) -> IngestResult | Response:
    if body.count(b"\n") > MAX_LINES:
        raise HTTPException(413, f"The body has more than {MAX_LINES:,} lines. Send it in smaller parts.")
    lines = enumerate(body.removeprefix(codecs.BOM_UTF8).split(b"\n"), 1)
    records = {line_number: record for line_number, line in lines if (record := line.strip())}
    errors, warnings = _validate_lines(services.db, records) if should_validate else ([], [])
    if errors:
        set_refusal_cause(request, "invalid_event", errors[0].field)
        return build_error_response(422, _describe_invalid_lines(errors))
    # Kafka would permanently reject a much larger record, and with it the other lines of the body.
    services.publisher.publish([record[: MAX_RECORD_BYTES + 1] for record in records.values()])
    return IngestResult(
        accepted=len(records), warning_count=len(warnings) or None, warnings=warnings[:_MAX_REPORTED_ERRORS] or None
    )


def _validate_lines(db: Database, records: dict[int, bytes]) -> tuple[list[LineError], list[LineError]]:
    """Return the errors and the warnings. `records` is keyed by line number."""
    latest, line_numbers = datetime.now(UTC) + MAX_CLOCK_SKEW, list(records)
    batch = decode_records(list(records.values()), latest=latest, reject_misnamed_fields=True)
    errors = [
        LineError(line=line_numbers[index], field=error.field, cause=error.cause)
        for index, error in batch.rejected.items()
    ]
    warnings: list[LineError] = []
    for copy in [] if errors else check_copies(db, batch):
        line_error = LineError(line=line_numbers[copy.record_index], field=copy.field, cause=copy.cause)
        (errors if copy.kind == "conflicting" else warnings).append(line_error)
    return errors, warnings


def _describe_invalid_lines(errors: list[LineError]) -> InvalidLines:
    first = errors[0]
    format_hint = "" if first.field else " The body must have one JSON object on each line."
    detail = f"line {first.line}: {InvalidRecord(first.field, first.cause)}. Nothing was stored.{format_hint}"
    return InvalidLines(detail=detail, invalid_lines=len(errors), errors=errors[:_MAX_REPORTED_ERRORS])
