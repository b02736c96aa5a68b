from fastapi import APIRouter

from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.api.errors import describe_errors
from tokenbook_ledger.runs.tree_results import TraceReport
from tokenbook_ledger.runs.tree_trace import query_trace

router = APIRouter(tags=["spend"])


@router.get("/v1/traces/{trace_id:path}", responses=describe_errors({404: "No event has this trace id."}))
def get_trace(db: Db, reader: TenantReader, trace_id: str) -> TraceReport:
    """Cost by step, by agent and by tool, the findings, and the event of each attempt."""
    return query_trace(db, trace_id, reader.tenant)
