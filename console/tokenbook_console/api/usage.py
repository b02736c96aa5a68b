from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.api.errors import describe_errors
from tokenbook_ledger.periods import Period, parse_duration
from tokenbook_ledger.reporting.results import UsageReport
from tokenbook_ledger.reporting.usage import UsageQuery, compare_usage, query_usage

router = APIRouter(tags=["spend"])

RESERVED_PARAMETERS = frozenset({"group_by", "from", "to", "since", "compare", "limit"})
_QUERY_ERRORS = frozendict({400: "A field is unknown, the period is invalid, or the query exceeds a limit."})


def split_group_by(values: Iterable[str]) -> list[str]:
    return [name.strip() for names in values for name in names.split(",") if name.strip()]


async def parse_usage_query(
    request: Request,
    reader: TenantReader,
    group_by: Annotated[list[str] | None, Query(description="Comma-separated fields or tags")] = None,
    start: Annotated[str | None, Query(alias="from", description="A month, date or time; UTC unless stated")] = None,
    end: Annotated[str | None, Query(alias="to", description="Exclusive")] = None,
    since: Annotated[str | None, Query(description="A duration such as 15m or 7d; replaces `from`")] = None,
    limit: Annotated[int | None, Query(ge=1)] = None,
) -> UsageQuery:
    """Every other parameter is a filter, so a misspelt parameter is rejected instead of ignored."""
    params = request.query_params
    return UsageQuery(
        split_group_by(group_by or []),
        {name: params.getlist(name) for name in params if name not in RESERVED_PARAMETERS},
        Period.parse(start, end, since),
        limit,
        reader.tenant,
    )


RequestedUsageQuery = Annotated[UsageQuery, Depends(parse_usage_query)]


@router.get("/v1/usage", responses=describe_errors(_QUERY_ERRORS))
def get_usage(
    db: Db, query: RequestedUsageQuery, shift: Annotated[str | None, Query(alias="compare")] = None
) -> UsageReport:
    """Spend by any fields or tags. Any other parameter is a filter, as in `tenant=acme` or `tags.plan=free`.

    A repeated filter accepts any of its values. `user_id!=x` excludes a value, and `user_id!=` selects the calls that
    have one. `cost_gap=unpriced` selects the calls that `unpriced_calls` counts.

    `compare=1d` adds each row's change from the same period one day earlier.
    """
    return compare_usage(db, query, parse_duration(shift, "`compare`")) if shift else query_usage(db, query)
