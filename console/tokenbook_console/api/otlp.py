"""OTLP/HTTP. An exporter retries after 429, 502, 503 and 504 only, and drops its batch on any other error."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tokenbook_console.api.bodies import decompress_body, set_body_limit
from tokenbook_console.api.context import AppServices, Ingester
from tokenbook_console.api.errors import get_http_status
from tokenbook_console.otlp import limits, wire
from tokenbook_console.otlp.requests import ConvertedRequest, convert_log_request, convert_trace_request
from tokenbook_console.publisher import Publisher
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.database import DATABASE_ERRORS

_MEDIA_TYPES = (wire.PROTOBUF, wire.JSON)
_CONTENT: dict[str, Any] = {media_type: {"schema": {}} for media_type in _MEDIA_TYPES}
_REQUEST_BODY = {
    "requestBody": {"description": "The signal's export request, as OTLP defines it.", "content": _CONTENT}
}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": _CONTENT, "description": "The signal's export response, which counts the invalid records."},
    400: {"content": _CONTENT, "description": "The body is not the signal's export request."},
    413: {"content": _CONTENT, "description": "The body is too large, or has too many records or attributes."},
    415: {"content": _CONTENT, "description": "The Content-Type is not supported."},
    503: {"content": _CONTENT, "description": "Kafka or ClickHouse is unavailable. Retry the request."},
}
# The limits apply to one request, so the number of threads bounds the total. Waiting bodies stay compressed.
_converter_pool = ThreadPoolExecutor(max_workers=2, thread_name_prefix="otlp")


class _OtlpRoute(APIRoute):
    """Returns every error, including authentication errors, as a `google.rpc.Status` in the request's encoding."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle_request = super().get_route_handler()

        async def handle_errors(request: Request) -> Response:
            try:
                return await handle_request(request)
            except HTTPException as error:
                return _encode_error(request, error.status_code, error.detail, error.headers)
            except limits.RequestTooLarge as error:
                return _encode_error(request, 413, str(error))
            except UserError as error:
                return _encode_error(request, get_http_status(error), str(error))
            except DATABASE_ERRORS:
                return _encode_error(request, 503, "ClickHouse is unavailable, so the token cannot be checked.")

        return handle_errors


router = APIRouter(tags=["ingest"], route_class=_OtlpRoute, responses=_RESPONSES)


@router.post("/v1/traces", openapi_extra=_REQUEST_BODY)
async def post_traces(request: Request, _: Ingester, services: AppServices) -> Response:
    """OTLP/HTTP. Each span of a model call becomes an event. Returns 200 after Kafka acknowledges all of them."""
    converted = await _publish_request(request, services.publisher, convert_trace_request)
    response = ExportTraceServiceResponse(partial_success=_build_partial_success(converted, "rejected_spans"))
    return _encode_response(request, response)


@router.post("/v1/logs", openapi_extra=_REQUEST_BODY)
async def post_logs(request: Request, _: Ingester, services: AppServices) -> Response:
    """OTLP/HTTP. Each model call that Claude Code or Codex logs becomes an event. Other records are discarded."""
    converted = await _publish_request(request, services.publisher, convert_log_request)
    response = ExportLogsServiceResponse(partial_success=_build_partial_success(converted, "rejected_log_records"))
    return _encode_response(request, response)


@router.post("/v1/metrics", openapi_extra=_REQUEST_BODY)
async def post_metrics(request: Request, _: Ingester) -> Response:
    """OTLP/HTTP. Discards the body without decoding it, so that one endpoint setting can serve all three signals."""
    _prepare_request(request)
    async for _chunk in request.stream():
        pass
    return _encode_response(request, ExportMetricsServiceResponse())


def _prepare_request(request: Request) -> None:
    if _get_media_type(request) not in _MEDIA_TYPES:
        raise HTTPException(415, f"The Content-Type must be {' or '.join(_MEDIA_TYPES)}.")
    set_body_limit(request, limits.MAX_BODY_BYTES)


async def _publish_request(
    request: Request, publisher: Publisher, convert_request: Callable[[bytes, str], ConvertedRequest]
) -> ConvertedRequest:
    _prepare_request(request)
    body = await request.body()
    converted = await asyncio.get_running_loop().run_in_executor(
        _converter_pool, lambda: convert_request(decompress_body(request, body), _get_media_type(request))
    )
    if records := converted.notices + converted.records:
        await run_in_threadpool(publisher.publish, records)
    return converted


def _build_partial_success(converted: ConvertedRequest, count_field: str) -> Any:
    """Return the fields of the signal's `partial_success` message, or None if no record is invalid."""
    if not converted.first_error:
        return None
    message = f"{converted.first_error}. See `tokenbook dead-letters`."
    return {count_field: converted.rejected_count, "error_message": message}


def _encode_response(request: Request, message: Message) -> Response:
    media_type = _get_media_type(request)
    return Response(wire.encode_message(message, media_type), media_type=media_type)


def _get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _encode_error(request: Request, status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    media_type = wire.PROTOBUF if _get_media_type(request) == wire.PROTOBUF else wire.JSON
    return Response(wire.encode_status(message, media_type), status, headers, media_type)
