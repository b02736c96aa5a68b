"""The dashboard's pages and static files. They are not in the OpenAPI document."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from tokenbook_console.api.context import TenantReader
from tokenbook_console.api.results import SessionInfo
from tokenbook_console.dashboard import api_docs
from tokenbook_console.dashboard.pages import (
    alerts,
    audit,
    bill_downloads,
    bill_import,
    bills,
    budgets,
    budgets_download,
    call,
    calls,
    calls_download,
    dead_letters,
    explore,
    filter_values,
    findings,
    model_price,
    month_list,
    months,
    overview,
    pipeline,
    rag,
    rates,
    repricing,
    runs,
    silences,
    tokens,
    trace,
)
from tokenbook_console.dashboard.rendering import SECURITY_HEADERS, render_page
from tokenbook_ledger.errors import NotFound

_SPEND_PAGES = (overview, explore, filter_values, calls, calls_download, call, runs, findings, trace, rag)
_FINANCE_PAGES = (bills, bill_downloads, bill_import, month_list, months, rates, model_price, repricing, audit)

router = APIRouter(include_in_schema=False)
for _module in (
    *_SPEND_PAGES,
    *_FINANCE_PAGES,
    alerts,
    silences,
    budgets,
    budgets_download,
    pipeline,
    dead_letters,
    tokens,
):
    router.include_router(_module.router)

_PLOTLY_PATH = Path(str(files("plotly") / "package_data" / "plotly.min.js"))
_STATIC_FILES = frozendict({path.name: path for path in [*(Path(__file__).parent / "static").iterdir(), _PLOTLY_PATH]})


@router.get("/static/{name}")
def get_static_file(name: str) -> Response:
    """Browsers may cache plotly.js, which is large, indefinitely: its URL contains its version."""
    if name not in _STATIC_FILES:
        raise NotFound(f"The dashboard has no file {name!r}.")
    cache_control = "max-age=31536000, immutable" if name == _PLOTLY_PATH.name else "no-cache"
    return FileResponse(_STATIC_FILES[name], headers=SECURITY_HEADERS | {"Cache-Control": cache_control})


@router.get("/session")
def check_token(reader: TenantReader) -> SessionInfo:
    """The page calls this before it stores a token, so that a link with an invalid token does not end the session."""
    return SessionInfo(name=reader.name)


@router.get("/docs")
def show_api_reference(request: Request) -> Response:
    """Needs no token, like the OpenAPI document that it shows."""
    return render_page(request, "docs.html", **api_docs.build_reference(request.app.openapi()))
