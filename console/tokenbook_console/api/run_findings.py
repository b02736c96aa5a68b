from fastapi import APIRouter

from tokenbook_console.api.context import Db
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.usage import RequestedUsageQuery
from tokenbook_ledger.runs.findings import query_findings
from tokenbook_ledger.runs.findings_results import RunFindings

router = APIRouter(tags=["spend"])


@router.get("/v1/runs/findings", responses=describe_errors({400: "A field is unknown, or the period is invalid."}))
def get_run_findings(db: Db, query: RequestedUsageQuery) -> RunFindings:
    """Loops, uncached history and fan-outs in the costliest runs, each with an estimated saving.

    The period and the filters are those of `/v1/usage`, and select whole runs. Without `from` or `since`, the period
    is the ledger's last 30 days. `limit` caps the findings, and defaults to 100.
    """
    return query_findings(db, query)
