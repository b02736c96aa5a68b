"""The rates page: what each model in use was charged, and the cards."""

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Caches, Db, Reader
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.downloads import build_csv_response, build_file_response
from tokenbook_console.dashboard.listing import get_list_params
from tokenbook_console.dashboard.rate_lists import MODELS, build_rates_table
from tokenbook_console.dashboard.rates_scope import RatesScope, RequestedScope
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.rates.model_price import get_unit_quantity
from tokenbook_ledger.rates.model_rates import query_model_rates
from tokenbook_ledger.rates.repricing import load_pending_revisions
from tokenbook_ledger.reporting.results import UsageReport
from tokenbook_ledger.reporting.usage import query_usage
from tokenbook_ledger.storage.database import Database

router = APIRouter(route_class=PageRoute)


@router.get("/rates")
def show_rates(request: Request, _: Reader, db: Db, caches: Caches, scope: RequestedScope) -> Response:
    timeline, spend = load_timeline(db), _query_model_usage(db, scope)
    page = MODELS.paginate_rows(request, spend.rows)
    return render_page(
        request,
        "rates.html",
        scope=scope,
        selection=scope.selection,
        spend=spend,
        page=page,
        list_params=get_list_params(request),
        report=query_model_rates(db, timeline, scope.period, page.rows),
        card=timeline.current,
        get_unit_quantity=get_unit_quantity,
        pending_revisions=load_pending_revisions(db, timeline),
        impact=caches.list_price_impact.load_impact(),
    )


@router.get("/rates.csv")
def download_rates(request: Request, _: Reader, db: Db, scope: RequestedScope) -> Response:
    state = MODELS.parse_state(request)
    rows = MODELS.select_rows(state, _query_model_usage(db, scope).rows)
    report = query_model_rates(db, load_timeline(db), scope.period, rows)
    file_stem = build_file_stem("rates", {"provider": scope.providers, "search": state.search}, scope.period)
    return build_csv_response(file_stem, *build_rates_table(report))


@router.get("/rates/cards/{card}.toml")
def download_card(_: Reader, db: Db, card: str) -> Response:
    """`rates apply` refuses an empty file, so a card without text gets a comment."""
    stored_card = load_timeline(db).get_card(card)
    text = stored_card.text or "# List prices only.\n"
    return build_file_response(f"rates-{stored_card.id}.toml", text.encode(), "application/toml")


def _query_model_usage(db: Database, scope: RatesScope) -> UsageReport:
    return query_usage(db, scope.selection.build_query("provider", "model"))
