from typing import Annotated, Self
from uuid import UUID

from confluent_kafka import KafkaException
from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, model_validator

from tokenbook_console.api.bodies import read_body
from tokenbook_console.api.context import Admin, AppServices, Caches, Db, IngesterOrReader, Reader
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.pipeline_health import query_health
from tokenbook_console.api.results import PipelineProblem, Problem
from tokenbook_console.api.tokens import ReasonParameter
from tokenbook_ledger.diagnostics import results, status, verify
from tokenbook_ledger.errors import Unavailable
from tokenbook_ledger.ingestion import dead_letter_queries, dead_letters
from tokenbook_ledger.ingestion.dead_letter_queries import DeadLetterFilter
from tokenbook_ledger.ingestion.results import DeadLetterList, DiscardResult, ReplayResult
from tokenbook_ledger.periods import Period
from tokenbook_ledger.rates.requests import Reason
from tokenbook_schemas.event import Timestamp
from tokenbook_stream.kafka.topic import TopicAdmin

router = APIRouter(tags=["maintenance"])

_BINARY_MEDIA_TYPE = "application/octet-stream"
_NOT_OPEN_ERROR = frozendict({404: "No open dead letter has the id."})
_REPLAY_ERRORS = _NOT_OPEN_ERROR | {503: "Kafka did not acknowledge the records. Retry."}


class DeadLetterSelection(BaseModel, extra="forbid"):
    ids: Annotated[list[Annotated[str, Field(max_length=64)]], Field(max_length=1000)] = []
    all: bool = False
    reason: Reason | None = Field(None, description="Recorded in the audit log.")

    @model_validator(mode="after")
    def _require_ids_or_all(self) -> Self:
        if bool(self.ids) == self.all:
            raise ValueError("set exactly one of `ids` and `all`")
        return self

    def build_filter(self) -> DeadLetterFilter:
        return DeadLetterFilter(self.ids or None)


class VerifyRequest(BaseModel, extra="forbid"):
    hours: Annotated[list[Timestamp], Field(max_length=1000)]
    repair: bool = False


@router.get("/v1/dead-letters")
def list_dead_letters(_: Admin, db: Db, limit: Annotated[int, Query(ge=1, le=10_000)] = 100) -> DeadLetterList:
    """The open dead letters. Requires the admin scope, because a rejected record may contain any data."""
    return dead_letter_queries.query_dead_letters(db, limit)


@router.get(
    "/v1/dead-letters/{letter_id}",
    response_class=Response,
    responses={200: {"content": {_BINARY_MEDIA_TYPE: {}}}, **describe_errors({404: "No dead letter has the id."})},
)
def get_dead_letter(_: Admin, db: Db, letter_id: str) -> Response:
    """The record's original bytes."""
    headers = {"X-Content-Type-Options": "nosniff"}
    return Response(dead_letter_queries.load_payload(db, letter_id), media_type=_BINARY_MEDIA_TYPE, headers=headers)


@router.put("/v1/dead-letters/{letter_id}", responses=describe_errors(_REPLAY_ERRORS | {400: "The body is invalid."}))
async def replace_dead_letter(
    request: Request, admin: Admin, services: AppServices, letter_id: str, reason: ReasonParameter = ""
) -> ReplayResult:
    """Publishes the request body, a corrected record, in place of the dead letter."""
    arguments = (services.db, services.publisher.publish, letter_id, await read_body(request), admin.name, reason)
    return await run_in_threadpool(dead_letters.replay_corrected_record, *arguments)


@router.post("/v1/dead-letters/replay", responses=describe_errors(_REPLAY_ERRORS))
def replay_dead_letters(admin: Admin, services: AppServices, selection: DeadLetterSelection) -> ReplayResult:
    return dead_letters.replay_records(
        services.db, services.publisher.publish, selection.build_filter(), admin.name, selection.reason or ""
    )


@router.post("/v1/dead-letters/discard", responses=describe_errors(_NOT_OPEN_ERROR))
def discard_dead_letters(admin: Admin, db: Db, selection: DeadLetterSelection) -> DiscardResult:
    return dead_letters.discard_records(db, selection.build_filter(), admin.name, selection.reason or "")


@router.get("/v1/verify", responses=describe_errors({400: "The period is invalid."}))
def plan_verification(
    _: Admin,
    db: Db,
    start: Annotated[str | None, Query(alias="from")] = None,
    end: Annotated[str | None, Query(alias="to")] = None,
) -> results.VerificationPlan:
    """The hours to verify, in groups that are small enough for one request each."""
    return results.VerificationPlan(groups=verify.list_hour_groups(db, Period.parse(start, end)))


@router.post("/v1/verify")
def verify_hours(_: Admin, db: Db, body: VerifyRequest) -> results.VerificationResult:
    """Compares the aggregates of `hours` with the raw rows."""
    return results.VerificationResult(differences=verify.verify_hour_aggregates(db, body.hours, repair=body.repair))


@router.get(
    "/v1/status",
    response_model=results.PipelineStatus,
    responses={503: {"model": PipelineProblem | Problem, "description": "ClickHouse cannot be read."}},
)
def get_status(_: Reader, services: AppServices, caches: Caches) -> results.PipelineStatus | Response:
    """The health of each hop, with lag, refused requests, losses, unpriced models and untagged spend.

    The status is 200 whenever ClickHouse can be read, so test `health.state`.
    """
    health, refusals, is_ledger_readable = query_health(services, caches)
    if not is_ledger_readable:
        return JSONResponse(PipelineProblem(detail=health.describe_state(), health=health).model_dump(mode="json"), 503)
    return results.PipelineStatus(
        **dict(status.query_ledger_status(services.db)),
        kafka=services.publisher.kafka["bootstrap.servers"],
        topic=services.publisher.topic,
        health=health,
        refusals=refusals,
    )


@router.get("/v1/status/topic", responses=describe_errors({503: "Kafka did not describe the topic."}))
def get_topic_settings(_: Reader, services: AppServices) -> results.TopicStatus:
    """The usage topic's partitions, replicas and retention."""
    try:
        return TopicAdmin(services.publisher.kafka, services.publisher.topic).get_settings()
    except KafkaException as error:
        raise Unavailable(f"Cannot describe the topic: {error.args[0].str()}.") from error


@router.get("/v1/probes/{event_id}")
def get_probe(_: IngesterOrReader, db: Db, event_id: UUID) -> results.ProbeStatus:
    """Whether a probe notice has reached the ledger."""
    return results.ProbeStatus(arrived=status.is_probe_stored(db, event_id))
