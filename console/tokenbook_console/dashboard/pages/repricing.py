"""The form that previews and confirms a re-pricing, and the page that follows a revision."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from decimal import Decimal
from operator import itemgetter
from typing import Any

from fastapi import APIRouter, BackgroundTasks, Request, Response

from tokenbook_console.api.context import Admin, Caches, Db, Reader
from tokenbook_console.dashboard.audit import describe_coverage
from tokenbook_console.dashboard.forms import FormState, SubmittedForm, build_redirect
from tokenbook_console.dashboard.listing import Getter, MemoryList
from tokenbook_console.dashboard.rate_lists import DIFFERENCES
from tokenbook_console.dashboard.rates_scope import RatesScope, RequestedScope
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.billing.closing.store import list_closed_months
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.periods import DAY, MIN_TIMESTAMP, parse_timestamp
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.rates import changes
from tokenbook_ledger.rates.history import list_revision_changes
from tokenbook_ledger.rates.preview import preview_repricing, sum_comparison_rows
from tokenbook_ledger.rates.repricing import load_pending_revisions, run_job
from tokenbook_ledger.rates.requests import ConfirmRepriceRequest, RepriceRequest
from tokenbook_ledger.rates.results import PriceComparisonRow, RepricePreview
from tokenbook_ledger.storage.database import Database

router = APIRouter(route_class=PageRoute)

_DIMENSIONS = frozendict(model="Model", provider="Provider", tenant="Tenant")
_CONFIRMATION_FIELDS = ("from", "to", "revision", "previewed_card", "previewed_change_usd")


@router.get("/rates/reprice")
def show_repricing_form(
    request: Request, _: Admin, db: Db, scope: RequestedScope, only_unpriced: bool = False
) -> Response:
    """A URL that has `from` or `only_unpriced` is previewed immediately."""
    # The default period must not hide older unpriced calls.
    start = MIN_TIMESTAMP if only_unpriced and not scope.selection.period_params else scope.period.start
    values = {"first_day": "" if start == MIN_TIMESTAMP else str(start.date()), "only_unpriced": "true" * only_unpriced}
    form = FormState(values | {"last_day": str(scope.selection.last_day)})
    has_preview = only_unpriced or "from" in scope.selection.period_params
    preview = _compute_preview(db, form, _parse_period(form)) if has_preview else None
    return _render_form(request, db, scope, form, preview)


@router.post("/rates/reprice")
def submit_repricing_form(
    request: Request,
    admin: Admin,
    db: Db,
    caches: Caches,
    scope: RequestedScope,
    form: SubmittedForm,
    tasks: BackgroundTasks,
) -> Response:
    if form["step"] != "confirm":
        return _render_form(request, db, scope, form, _compute_preview(db, form, _parse_period(form)))
    # The preview is repeated over its own period, because calls may have been stored in that period since.
    previewed = {name: form[name] for name in _CONFIRMATION_FIELDS}
    preview = _compute_preview(db, form, {name: previewed[name] for name in ("from", "to")})
    if preview and (reason := form.parse_reason()) and not form.errors:
        with form.catch_errors():
            if _dump_confirmation(preview) != {name: form[name] for name in _dump_confirmation(preview)}:
                raise UserError("The calls or the rates changed after the preview. Check this new preview.")
            fields = previewed | {"only_unpriced": bool(form["only_unpriced"]), "reason": reason}
            # The entry is appended now. The runner rewrites the events instead of the returned job.
            changes.reprice_events(db, ConfirmRepriceRequest.model_validate(fields), admin.name).close()
            tasks.add_task(caches.revision_runner.run_pending_revisions)
            return build_redirect(scope.build_url(f"/rates/revisions/{preview.confirm.revision}"))
    return _render_form(request, db, scope, form, preview)


@router.get("/rates/revisions/{revision}")
def show_revision(
    request: Request, _: Reader, db: Db, caches: Caches, scope: RequestedScope, revision: int
) -> Response:
    timeline = load_timeline(db)
    if not 1 <= revision <= timeline.revision:
        raise NotFound(f"The timeline has no revision {revision}.")
    reached = load_pending_revisions(db, timeline).get(revision)
    return render_page(
        request,
        "revision.html",
        refresh_seconds=None if reached is None else 1,
        scope=scope,
        form=FormState(),
        entry=timeline.get_entry(revision),
        changes=DIFFERENCES.paginate_rows(request, list_revision_changes(timeline, revision)),
        coverage=describe_coverage(timeline.get_entry(revision)),
        reached=reached,
        runner=caches.revision_runner,
    )


@router.post("/rates/revisions/{revision}")
def resume_revision(_: Admin, caches: Caches, scope: RequestedScope, revision: int, tasks: BackgroundTasks) -> Response:
    if not caches.revision_runner.is_running:
        tasks.add_task(caches.revision_runner.run_pending_revisions)
    return build_redirect(scope.build_url(f"/rates/revisions/{revision}"))


def _parse_period(form: FormState) -> dict[str, str]:
    """Return the request's `from` and exclusive `to`."""
    days: dict[str, date] = {}
    for name in ("first_day", "last_day"):
        with form.catch_errors(name):
            if form[name]:
                days[name] = parse_timestamp(form[name]).date()
    if not form["first_day"] and not form["only_unpriced"]:
        form.errors["first_day"] = "Enter the first day, or re-price only the unpriced calls."
    if days.get("first_day", date.min) > days.get("last_day", date.max):
        form.errors["last_day"] = "The last day is before the first day."
    return {"from": str(days.get("first_day", "")), "to": str(days["last_day"] + DAY) if "last_day" in days else ""}


def _compute_preview(db: Database, form: FormState, period: Mapping[str, str]) -> RepricePreview | None:
    if not form.errors:
        with form.catch_errors():
            request = RepriceRequest.model_validate({**period, "only_unpriced": bool(form["only_unpriced"])})
            return run_job(preview_repricing(db, request, form["by"] if form["by"] in _DIMENSIONS else "model"))
    return None


def _dump_confirmation(preview: RepricePreview) -> dict[str, str]:
    values = preview.confirm.model_dump(mode="json") | {"changed_events": preview.total.changed_events}
    return {name: str(value) for name, value in values.items()}


def _paginate_preview(request: Request, preview: RepricePreview) -> dict[str, Any]:
    """List the groups that have a changed event. `other_sums` covers all other groups, so the table sums."""
    get_name = itemgetter(preview.by)
    sort_keys: dict[str, Getter] = {"name": get_name, "events": "changed_events", "before": "cost_before_usd"}
    sort_keys |= {"after": "cost_after_usd", "change": "change_usd", "size": _get_change_size}
    groups = MemoryList("groups", preview.by, sort_keys, "-size", preview.by, search_fields=[get_name])
    page = groups.paginate_rows(request, [row for row in preview.rows if row.changed_events])
    page = replace(page, other_rows=[*page.other_rows, *(row for row in preview.rows if not row.changed_events)])
    return {"groups": page, "other_sums": sum_comparison_rows(page.other_rows) if page.other_rows else None}


def _get_change_size(row: PriceComparisonRow) -> Decimal:
    """An unknown change ranks above any amount."""
    return Decimal("Infinity") if row.change_usd is None else abs(row.change_usd)


def _render_form(
    request: Request, db: Database, scope: RatesScope, form: FormState, preview: RepricePreview | None
) -> Response:
    timeline = load_timeline(db)
    changed_months = preview.changed_months if preview else []
    return render_page(
        request,
        "repricing.html",
        scope=scope,
        form=form,
        dimensions=_DIMENSIONS,
        card=timeline.current,
        pending_revisions=load_pending_revisions(db, timeline),
        preview=preview,
        **(_paginate_preview(request, preview) if preview else {}),
        previewed=preview and _dump_confirmation(preview),
        closed_months=sorted(closed.month for closed in list_closed_months(db) if closed.month in changed_months),
    )
