"""Routes for retags and erasures. A user's id is sent only in a request body, which proxies do not log."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from tokenbook_console.api.context import Admin, Db, Reader
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.jobs import JobResponse, describe_job, respond_with_job
from tokenbook_ledger.corrections import completion, erase, history, requests, results, retag

router = APIRouter(prefix="/v1/corrections", tags=["corrections"])

_RETAG_ERRORS = frozendict({400: "An invalid label or period, an unfinished correction, or a stale preview."})
_ERASURE_ERRORS = frozendict({400: "An empty id, an unfinished correction, a stale preview, or a missing grant."})


@router.get("")
def list_corrections(
    _: Reader,
    db: Db,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
    offset: Annotated[int, Query(ge=0, lt=2**32)] = 0,
) -> results.CorrectionList:
    """The timeline of retags and erasures, which is also their audit trail."""
    return history.query_corrections(db, limit, offset)


@router.post("/retag/preview", **describe_job(results.RetagPreview, _RETAG_ERRORS))
def preview_retag(_: Admin, db: Db, body: requests.RetagRequest, request: Request) -> JobResponse:
    """The spend that would move, and its cost before and after. Writes nothing."""
    return respond_with_job(request, retag.preview_retag(db, body))


@router.post("/retag", **describe_job(results.CorrectionResult, _RETAG_ERRORS))
def retag_events(admin: Admin, db: Db, body: requests.ConfirmRetagRequest, request: Request) -> JobResponse:
    """Sets labels on the previewed calls, and on those of the same period that arrive later."""
    return respond_with_job(request, retag.retag_events(db, body, admin.name))


@router.post("/erase/preview", responses=describe_errors(_ERASURE_ERRORS))
def preview_erasure(_: Admin, db: Db, body: requests.ErasureRequest) -> results.ErasurePreview:
    """What an erasure would remove, and what it would leave. Writes nothing."""
    return erase.preview_erasure(db, body)


@router.post("/erase", **describe_job(results.CorrectionResult, _ERASURE_ERRORS))
def erase_user(admin: Admin, db: Db, body: requests.ConfirmErasureRequest, request: Request) -> JobResponse:
    """Removes the identifiers of one user of one tenant. It cannot be undone, and changes no total."""
    return respond_with_job(request, erase.erase_user(db, body, admin.name))


@router.post("/resume", **describe_job(results.CorrectionResumeResult, {400: "A ClickHouse grant is missing."}))
def resume_corrections(_: Admin, db: Db, request: Request) -> JobResponse:
    """Finishes the corrections that a crash or a lost connection interrupted."""
    return respond_with_job(request, completion.resume_corrections(db))
