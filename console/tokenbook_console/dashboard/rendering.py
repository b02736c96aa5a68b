"""Renders pages and error pages, with security headers."""

import logging
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined

from tokenbook_console.api.errors import FULL_DISK_DETAIL, format_validation_error, get_http_status
from tokenbook_console.dashboard import filters
from tokenbook_console.dashboard.menu import Menu
from tokenbook_console.dashboard.selection import build_link
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.serialization import expand_exponent
from tokenbook_ledger.storage.database import DATABASE_ERRORS
from tokenbook_ledger.storage.disk import is_disk_full_error

log = logging.getLogger("tokenbook.dashboard")

# plotly.js adds inline <style> elements. The other directives stop a style from loading anything cross-origin.
SECURITY_HEADERS = frozendict(
    {
        "Content-Security-Policy": (
            "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self';"
            " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        ),
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
        "X-Frame-Options": "DENY",
        "Cache-Control": "no-store",
    }
)
_ERROR_TITLES = frozendict({403: "Access denied", 404: "Not found", 503: "The ledger is unavailable"})

_templates = Environment(
    loader=PackageLoader("tokenbook_console.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=expand_exponent,
)
_templates.filters |= filters.FILTERS
_templates.globals |= {"link": build_link, "plotly_version": version("plotly")}


def render_page(
    request: Request, template: str, status: int = 200, /, *, refresh_seconds: int | None = None, **context: Any
) -> Response:
    """With `refresh_seconds`, the open page requests itself again at that interval. See `static/refresh.js`."""
    viewer, menu = getattr(request.state, "principal", None), Menu.from_request(request, context)
    context |= {"refresh_seconds": refresh_seconds, "rendered_at": datetime.now(UTC)}
    page = _templates.get_template(template).render(context, viewer=viewer, menu=menu, path=request.url.path)
    return HTMLResponse(page, status, SECURITY_HEADERS)


class PageRoute(APIRoute):
    """A GET without a token returns the app shell, whose script repeats the request with the stored token."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            if request.method == "GET" and not request.headers.get("authorization", "").lower().startswith("bearer "):
                return render_page(request, "shell.html")
            try:
                return await handle(request)
            except HTTPException as error:
                status, problem = error.status_code, error.detail
            except UserError as error:
                status, problem = get_http_status(error), str(error)
            except RequestValidationError as error:
                status, problem = 422, format_validation_error(error)
            except DATABASE_ERRORS as error:
                log.warning("ClickHouse failed on %s: %s", request.url.path, error)
                status, problem = 503, "ClickHouse failed or timed out. Try again, or narrow the period."
                problem = FULL_DISK_DETAIL if is_disk_full_error(error) else problem
            title = _ERROR_TITLES.get(status, "The request failed")
            return render_page(request, "error.html", status, title=title, problem=problem)

        return handle_request
