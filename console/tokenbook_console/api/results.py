"""The response models that are not ledger results: errors, health and the session."""

from typing import Literal

from tokenbook_ledger.health.results import PipelineHealth
from tokenbook_ledger.ingestion.results import LineError
from tokenbook_ledger.results import OMIT_IF_NONE, ResultModel


class Problem(ResultModel):
    detail: str


class InvalidLines(Problem):
    invalid_lines: int
    errors: list[LineError]
    """The first 20 errors."""


class PipelineProblem(Problem):
    health: PipelineHealth


class HealthStatus(ResultModel):
    status: Literal["ok", "unhealthy"]
    worker: str | None = OMIT_IF_NONE
    """The state of the worker in this process, if there is one."""
    failures: dict[str, str] | None = OMIT_IF_NONE
    """The cause for each of the worker's operations that fails. Present only if `status` is `unhealthy`."""


class SessionInfo(ResultModel):
    name: str
