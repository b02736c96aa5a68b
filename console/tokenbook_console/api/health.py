from fastapi import APIRouter, Response

from tokenbook_console.api.context import AppServices
from tokenbook_console.api.results import HealthStatus, Problem
from tokenbook_ledger.diagnostics.status import ping_database

router = APIRouter(tags=["health"])

_UNHEALTHY_RESPONSE = {"model": HealthStatus | Problem, "description": "The worker or ClickHouse is unhealthy."}


@router.get("/healthz", responses={503: _UNHEALTHY_RESPONSE})
def get_health(services: AppServices, response: Response) -> HealthStatus:
    """Returns 200 if ClickHouse responds and the worker in this process, if any, is neither stuck nor failing."""
    ping_database(services.db)
    health = services.worker_health
    if health and not health.is_healthy:
        response.status_code = 503
        return HealthStatus(status="unhealthy", worker=health.state, failures=health.failures)
    return HealthStatus(status="ok", worker=health.state if health else None)
