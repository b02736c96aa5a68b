"""The home page: spend, its change and forecast, and its completeness."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import AppServices, Caches, Db
from tokenbook_console.api.pipeline_health import query_health
from tokenbook_console.dashboard import charts
from tokenbook_console.dashboard.alert_views import query_active_views
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.selection import RequestedSelection
from tokenbook_ledger.alerts.listing import list_active_alerts
from tokenbook_ledger.reporting.forecast import compare_periods, forecast_month, query_first_hour
from tokenbook_ledger.reporting.results import UsageReport
from tokenbook_ledger.reporting.usage import query_usage
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase

router = APIRouter(route_class=PageRoute)

_MAX_CONCURRENT_QUERIES = 4
_REFRESH_SECONDS = 60
_MAX_ALERTS = 2


@router.get("/")
def show_overview(
    request: Request, request_db: Db, selection: RequestedSelection, services: AppServices, caches: Caches
) -> Response:
    db, pinned = MemoizedDatabase(request_db), selection.pin_period()

    def query_top_rows(dimension: str, *, is_cost_only: bool = True) -> UsageReport:
        query = pinned.build_query(dimension, limit=charts.MAX_NAMED_SERIES)
        return query_usage(db, replace(query, is_cost_only=is_cost_only))

    first_hour, spend = query_first_hour(db), query_top_rows("feature", is_cost_only=False)
    context: dict[str, Any] = {"selection": selection, "pinned": pinned, "spend": spend, "first_hour": first_hour}
    context["refresh_seconds"] = _REFRESH_SECONDS
    if selection.query.tenant is None:
        context["health"] = query_health(services, caches, should_check_kafka=False).health
        alerts, budgets = list_active_alerts(db), caches.budgets.load_budgets(caches.rule_sets.load_rules())
        views = query_active_views(db, budgets, alerts[:_MAX_ALERTS], has_drivers=False)
        context |= {"alert_views": views, "alert_count": len(alerts)}
    if not (spend.rows and first_hour):
        return render_page(request, "overview.html", **context)
    has_all_tenants = selection.query.tenant is None
    group_by = ("tenant", "feature") if has_all_tenants else ("feature", "step")
    comparison_query, dimensions = selection.build_query(*group_by), (*group_by, "model")
    with ThreadPoolExecutor(_MAX_CONCURRENT_QUERIES) as pool:
        chart = pool.submit(charts.build_spend_chart, db, selection, "feature", spend.rows)
        comparison = pool.submit(compare_periods, db, comparison_query, selection.end, first_hour)
        forecast = pool.submit(forecast_month, db, selection.query, selection.now, first_hour)
        rankings = pool.map(lambda name: spend if name == "feature" else query_top_rows(name), dimensions)
    context |= {"chart": chart.result(), "comparison": comparison.result(), "forecast": forecast.result()}
    context["rankings"] = dict(zip(dimensions, rankings, strict=True))
    return render_page(request, "overview.html", **context)
