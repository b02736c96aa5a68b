"""Responds with the result of a long job, after its progress if the client accepts NDJSON."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import Request
from fastapi.responses import StreamingResponse

from tokenbook_console.api.errors import FULL_DISK_DETAIL, describe_errors
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.rates import results
from tokenbook_ledger.rates.repricing import Job, run_job
from tokenbook_ledger.results import ResultModel
from tokenbook_ledger.serialization import serialize_json
from tokenbook_ledger.storage.database import DATABASE_ERRORS
from tokenbook_ledger.storage.disk import is_disk_full_error

log = logging.getLogger("tokenbook.console")

_NDJSON = "application/x-ndjson"

type JobResponse = ResultModel | StreamingResponse


def describe_job(result_type: type[ResultModel], errors: Mapping[int, str]) -> dict[str, Any]:
    """Build the route options that declare both media types and the error statuses."""
    line_type = results.RateJobLine[result_type]  # type: ignore[valid-type]
    line_schema = line_type.model_json_schema(mode="serialization", ref_template="#/components/schemas/{model}")
    del line_schema["$defs"]  # `response_model` adds the same models to the document's components.
    success = {"content": {_NDJSON: {"schema": line_schema}}}
    return {"response_model": result_type, "responses": describe_errors(errors) | {200: success}}


def respond_with_job(request: Request, job: Job[ResultModel]) -> JobResponse:
    if _NDJSON in request.headers.get("accept", ""):
        return StreamingResponse((f"{serialize_json(line)}\n" for line in _iter_lines(job)), media_type=_NDJSON)
    return run_job(job)


def _iter_lines[T](job: Job[T]) -> Iterator[results.RateJobLine[T]]:
    """The status code has already been sent, so an error becomes the last line."""
    try:
        while True:
            done, total = next(job)
            yield results.RateJobLine(done=done, total=total)
    except StopIteration as stop:
        yield results.RateJobLine(answer=stop.value)
    except UserError as error:
        yield results.RateJobLine(detail=str(error))
    except DATABASE_ERRORS as error:
        log.warning("ClickHouse failed during a job: %s", error)
        detail = "ClickHouse did not respond. The console's log has the cause."
        yield results.RateJobLine(detail=FULL_DISK_DETAIL if is_disk_full_error(error) else detail)
