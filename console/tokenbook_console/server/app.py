"""Assembles the routes, and converts exceptions to responses."""

import getpass
import logging
from importlib.metadata import version
from typing import Any, override

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from tokenbook_console.api.bodies import BodyLimitMiddleware
from tokenbook_console.api.context import Services
from tokenbook_console.api.disconnects import DisconnectMiddleware
from tokenbook_console.api.errors import (
    FULL_DISK_DETAIL,
    build_error_response,
    describe_errors,
    format_validation_error,
    get_http_status,
)
from tokenbook_console.api.openapi import complete_document
from tokenbook_console.api.refusals import RefusalMiddleware
from tokenbook_console.api.results import Problem
from tokenbook_console.server.routers import LazyRoutersMiddleware, include_routers, list_router_modules
from tokenbook_ledger.access.tokens import Principal
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.database import DATABASE_ERRORS
from tokenbook_ledger.storage.disk import is_disk_full_error

log = logging.getLogger("tokenbook.console")

_TOKEN_ERRORS = frozendict({401: "The token is missing or invalid.", 403: "The token lacks the required scope."})


class _ConsoleApp(FastAPI):
    @override
    def openapi(self) -> dict[str, Any]:
        """Every route inherits `_TOKEN_ERRORS` from the app. Remove them from the routes that need no token."""
        self.version = version("tokenbook")
        document = super().openapi()
        for operations in document["paths"].values():
            for operation in operations.values():
                if "security" not in operation:
                    for status in _TOKEN_ERRORS:
                        operation["responses"].pop(str(status), None)
        complete_document(document)
        return document


def create_app(services: Services, *, for_owner: bool = False, lazy_routers: bool = False) -> FastAPI:
    """With `for_owner`, the app requires no token: serve it only on a Unix socket that file permissions protect.

    With `lazy_routers`, a request imports the routes that it needs, and blocks other requests meanwhile.
    """
    app = _ConsoleApp(
        title="Tokenbook",
        docs_url=None,
        redoc_url=None,
        responses=describe_errors({**_TOKEN_ERRORS, 422: "A parameter is invalid."}),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.services = services
    app.state.caches = None
    app.state.owner = Principal(getpass.getuser(), "admin") if for_owner else None
    app.add_middleware(BodyLimitMiddleware)
    app.add_middleware(DisconnectMiddleware)
    app.add_middleware(RefusalMiddleware, services=services)
    if lazy_routers:
        app.add_middleware(LazyRoutersMiddleware, modules=list_router_modules(for_owner=for_owner))
    else:
        include_routers(app, list_router_modules(for_owner=for_owner))
    app.exception_handler(UserError)(_handle_user_error)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.exception_handler(OSError)(_handle_os_error)
    for error_type in DATABASE_ERRORS:
        app.exception_handler(error_type)(_handle_database_error)
    return app


async def _handle_user_error(request: Request, error: UserError) -> Response:
    return build_error_response(get_http_status(error), Problem(detail=str(error)))


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    return build_error_response(422, Problem(detail=format_validation_error(error)))


async def _handle_os_error(request: Request, error: OSError) -> Response:
    if not is_disk_full_error(error):
        raise error
    log.warning("A temporary file of %s could not be written: %s", request.url.path, error)
    return build_error_response(503, Problem(detail="The console's disk is full. Free space on it, and try again."))


async def _handle_database_error(request: Request, error: Exception) -> Response:
    """The error may name servers and tables, so only the log and the owner receive its text."""
    log.warning("ClickHouse failed on %s: %s", request.url.path, error)
    if is_disk_full_error(error):
        return build_error_response(503, Problem(detail=FULL_DISK_DETAIL))
    cause = f": {error}" if request.app.state.owner else ". The console's log has the cause."
    return build_error_response(503, Problem(detail=f"The ClickHouse request failed{cause}"))
