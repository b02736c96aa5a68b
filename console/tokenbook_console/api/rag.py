"""RAG reports and settings. Every report takes the period and the filters of `/v1/usage`."""

from typing import Annotated

from fastapi import APIRouter, Body

from tokenbook_console.api.context import Admin, Db, Reader
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.usage import RequestedUsageQuery
from tokenbook_ledger.rag import results, settings
from tokenbook_ledger.rag.reports import Reports
from tokenbook_schemas.rag_settings import RagSettings

router = APIRouter(prefix="/v1/rag", tags=["rag"])

_QUERY_ERRORS = describe_errors({400: "An unknown field, an invalid period, or a query that exceeds its limits."})
_SETTINGS_ERRORS = describe_errors({400: "`text` is empty, too long or invalid. Nothing was stored."})


@router.get("", responses=_QUERY_ERRORS)
def get_overview(db: Db, query: RequestedUsageQuery) -> results.RagOverview:
    """Segment shares, cost per answer, and advice. `group_by` applies to the segments, and defaults to `day`.

    Without `from` or `since`, each RAG report covers the ledger's last 30 days, starting at `default_from`.
    """
    return Reports(db, query).query_overview()


@router.get("/segments", responses=_QUERY_ERRORS)
def get_segments(db: Db, query: RequestedUsageQuery) -> results.SegmentReport:
    """Each segment's estimated share of the input tokens. `group_by` defaults to `day`."""
    return Reports(db, query).query_segments()


@router.get("/answers", responses=_QUERY_ERRORS)
def get_answers(db: Db, query: RequestedUsageQuery) -> results.AnswerCostReport:
    """Cost per answer and per correct answer, by workflow, and by k, chunk size, rerank depth and prompt version."""
    return Reports(db, query).query_answers()


@router.get("/advice", responses=_QUERY_ERRORS)
def get_advice(db: Db, query: RequestedUsageQuery) -> results.AdviceReport:
    """Recommended changes, ranked by estimated saving per month."""
    return Reports(db, query).query_advice()


@router.get("/calibration", responses=_QUERY_ERRORS)
def get_calibration(db: Db, query: RequestedUsageQuery) -> results.CalibrationReport:
    """The token counter's error, measured against the totals that providers reported."""
    return Reports(db, query).query_calibration()


@router.get("/settings")
def get_settings(db: Db, _: Reader) -> results.RagSettingsFiles:
    """The stored TOML file of expected steps and cache rules, and the built-in cache rules."""
    return results.RagSettingsFiles(text=settings.load_settings_text(db), built_in=settings.read_built_in_rules())


@router.put("/settings", responses=_SETTINGS_ERRORS, response_model_exclude_none=True)
def put_settings(db: Db, admin: Admin, text: Annotated[str, Body(embed=True)]) -> RagSettings:
    """Replace the stored TOML file with `text`, and return the parsed settings."""
    return settings.save_settings(db, text, admin.name)
