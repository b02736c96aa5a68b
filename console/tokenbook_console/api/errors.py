from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError

from tokenbook_console.api.results import Problem
from tokenbook_ledger.errors import Gone, NotFound, Unavailable, UserError
from tokenbook_ledger.serialization import serialize_json
from tokenbook_schemas.validation_errors import describe_validation_error

FULL_DISK_DETAIL = (
    "The ledger's disk is full, so this operation did not finish. Free space on it, and try again."
    " A re-pricing or a correction that has started resumes by itself."
)
_MAP_FIELDS = ("where",)
_MAX_REPORTED_ERRORS = 10
_STATUS_BY_ERROR = frozendict({NotFound: 404, Gone: 410, Unavailable: 503})


def get_http_status(error: UserError) -> int:
    return next((status for error_type, status in _STATUS_BY_ERROR.items() if isinstance(error, error_type)), 400)


def build_error_response(status: int, problem: Problem) -> Response:
    """`problem` may quote a lone surrogate from the request, which pydantic's JSON serializer rejects."""
    return Response(serialize_json(problem.model_dump()), status, media_type="application/json")


def format_validation_error(error: RequestValidationError) -> str:
    """Name each invalid parameter and the cause, but not the value."""
    # The first item of `loc` is the part of the request, such as `query`.
    details = (detail | {"loc": detail["loc"][1:]} for detail in error.errors()[:_MAX_REPORTED_ERRORS])
    problems = (describe_validation_error(detail, _MAP_FIELDS) for detail in details)
    return "; ".join(f"{field or 'body'}: {cause}" for field, cause in problems)


def describe_errors(descriptions: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """Build a route's `responses` argument from a description of each error status."""
    return {status: {"model": Problem, "description": text} for status, text in descriptions.items()}
