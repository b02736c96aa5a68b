from dataclasses import replace
from decimal import Decimal
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from tokenbook_console.api.context import Db
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.usage import RequestedUsageQuery
from tokenbook_ledger.runs.constants import OPTION_NAMES, RunSortKey, RunUnit
from tokenbook_ledger.runs.listing import query_runs
from tokenbook_ledger.runs.listing_results import RunReport
from tokenbook_ledger.runs.query import RunQuery

router = APIRouter(tags=["spend"])

_MAX_THRESHOLD = 10**15
CostThreshold = Annotated[Decimal, Query(ge=0, le=_MAX_THRESHOLD, decimal_places=12)]
CallThreshold = Annotated[int, Query(ge=0, le=_MAX_THRESHOLD)]
_QUERY_ERRORS = frozendict({400: "A field is unknown, the period is invalid, or the query exceeds a limit."})


async def parse_run_query(
    usage: RequestedUsageQuery,
    unit: RunUnit = "run",
    sort: RunSortKey = "cost",
    offset: Annotated[int, Query(ge=0, description="The number of rows to skip")] = 0,
    min_cost_usd: CostThreshold = Decimal(0),
    min_calls: CallThreshold = 0,
) -> RunQuery:
    filters = {name: values for name, values in usage.filters.items() if name not in OPTION_NAMES}
    return RunQuery(replace(usage, filters=filters), unit, sort, offset, min_cost_usd, min_calls)


RequestedRunQuery = Annotated[RunQuery, Depends(parse_run_query)]


@router.get("/v1/runs", responses=describe_errors(_QUERY_ERRORS))
def get_runs(db: Db, query: RequestedRunQuery) -> RunReport:
    """Runs or sessions by cost, with percentiles by agent, workflow and prompt version. `limit` defaults to 50.

    The period and the filters of `/v1/usage` select the runs that have a matching call, and each run is counted whole.
    `run_agent`, `run_workflow` and `run_prompt_version` select a group of the percentiles. `min_cost_usd` and
    `min_calls` restrict only the rows.
    """
    return query_runs(db, query)
