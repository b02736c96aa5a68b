"""Routes that exist on the owner's Unix socket only, never over TCP."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from tokenbook_console.api.context import Admin, Db
from tokenbook_console.api.errors import describe_errors
from tokenbook_ledger.reporting.free_sql import run_sql
from tokenbook_ledger.reporting.results import SqlResult
from tokenbook_ledger.storage.query_limits import MAX_TIMEOUT_SECONDS

router = APIRouter()

_ERRORS = frozendict(
    {400: "The statement is empty, exceeds a limit, or ClickHouse rejected it.", 503: "Too many queries are running."}
)


class SqlRequest(BaseModel):
    sql: str
    write: bool = False
    timeout_seconds: Annotated[int | None, Field(ge=1, le=MAX_TIMEOUT_SECONDS)] = None


@router.post("/v1/sql", response_model=SqlResult, responses=describe_errors(_ERRORS))
def execute_sql(_: Admin, db: Db, statement: SqlRequest) -> Response:
    body = run_sql(db, statement.sql, write=statement.write, timeout_seconds=statement.timeout_seconds)
    return Response(body, media_type="application/json")
