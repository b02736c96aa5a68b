"""Counts each error response of the ingest routes, whichever layer produced it."""

from datetime import UTC, datetime

from fastapi import Request
from fastapi.security.utils import get_authorization_scheme_param
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbook_console.api.context import Services
from tokenbook_ledger.health.refusals import RefusalKey
from tokenbook_ledger.health.results import RefusalCause
from tokenbook_ledger.storage.disk import describe_full_disk
from tokenbook_schemas.event import UsageEvent

INGEST_PATHS = frozenset({"/v1/events", "/v1/traces", "/v1/logs", "/v1/metrics"})
_CAUSE_BY_STATUS: frozendict[int, RefusalCause] = frozendict(
    {403: "insufficient_scope", 413: "too_large", 415: "unsupported_encoding"}
)


def set_refusal_cause(request: Request, cause: RefusalCause, field: str = "") -> None:
    """Name a cause that the status does not show. A `field` outside the schema is user text, and is dropped."""
    schema_field = field.partition(".")[0]
    request.state.refusal = (cause, schema_field if schema_field in UsageEvent.model_fields else "")


class RefusalMiddleware:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._services = services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in INGEST_PATHS:
            return await self._app(scope, receive, send)
        request = Request(scope)

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                self._count_refusal(request, message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_and_count)
        except Exception as error:
            if not isinstance(error, ClientDisconnect):
                self._count_refusal(request, 500)
            raise

    def _count_refusal(self, request: Request, status: int) -> None:
        principal, field = getattr(request.state, "principal", None), ""
        token = principal.name if principal else ""
        if status == 401:
            _, secret = get_authorization_scheme_param(request.headers.get("authorization"))
            token = self._services.tokens.get_revoked_name(secret) or ""
            cause: RefusalCause = "revoked_token" if token else "invalid_token" if secret else "missing_token"
        elif hasattr(request.state, "refusal"):
            cause, field = request.state.refusal
        elif status == 503 and not principal:
            cause = "clickhouse_unavailable"
        elif status == 503:  # after authentication, ingestion needs only Kafka, which may use the data directory
            directory = self._services.data_directory
            cause = "disk_full" if directory and describe_full_disk(directory) else "kafka_unavailable"
        else:
            cause = _CAUSE_BY_STATUS.get(status, "invalid_request" if status < 500 else "internal_error")
        key = RefusalKey(request.scope["path"], status, cause, field, token)
        self._services.refusals.count_refusal(key, datetime.now(UTC))
