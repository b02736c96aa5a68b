"""The form that sets one model's rate or alias."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from tokenbook_console.api.context import Admin, Db
from tokenbook_console.dashboard import price_form
from tokenbook_console.dashboard.forms import FormState, SubmittedForm, build_redirect
from tokenbook_console.dashboard.rate_lists import DIFFERENCES
from tokenbook_console.dashboard.rates_scope import RatesScope, RequestedScope
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.card_file import CardError
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.rates import model_price
from tokenbook_ledger.rates.model_price import ModelPrice
from tokenbook_ledger.rates.model_rates import query_unpriced_units
from tokenbook_ledger.rates.repricing import run_job
from tokenbook_ledger.rates.results import CardDiff, UpdateConfirmation
from tokenbook_ledger.reporting.results import UsageRow
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_schemas.event import Label

router = APIRouter(route_class=PageRoute)


@dataclass(frozen=True)
class _ModelContext:
    scope: RatesScope
    card: Card
    current_price: ModelPrice
    usage: UsageRow
    unit_fields: dict[str, tuple[str, str]]


def _load_model_context(
    _: Admin, db: Db, scope: RequestedScope, model: Annotated[Label, Query()] = ""
) -> _ModelContext:
    if len(scope.providers) != 1:
        raise UserError("The address must name exactly one `provider`. Open this form from the Rates page.")
    provider, card = scope.providers[0], load_timeline(db).current
    price = model_price.find_model_price(card, provider, model)
    usage = query_usage(db, UsageQuery(filters={"provider": [provider], "model": [model]}, period=scope.period)).total
    unpriced_units = query_unpriced_units(db, scope.period, provider, model) if usage.unpriced_calls else []
    has_tokens = usage.billed_input_tokens or usage.billed_output_tokens
    units = [*price.usd_by_unit, *unpriced_units, *([] if has_tokens or unpriced_units else ["requests"])]
    return _ModelContext(scope, card, price, usage, price_form.list_unit_fields(card, units))


RequestedModel = Annotated[_ModelContext, Depends(_load_model_context)]


@router.get("/rates/price")
def show_price_form(request: Request, context: RequestedModel) -> Response:
    return _render_form(request, context, price_form.build_form(context.current_price))


@router.post("/rates/price")
def submit_price_form(request: Request, admin: Admin, db: Db, context: RequestedModel, form: SubmittedForm) -> Response:
    provider, model = context.current_price.provider, context.current_price.model
    price = price_form.parse_price(form, context.card, provider, model, context.unit_fields, context.usage)
    preview = None
    if not form.errors:
        with form.catch_errors():
            try:
                preview = model_price.preview_model_price(db, price)
            except CardError as error:
                price_form.assign_card_errors(form, context.card, context.unit_fields, error)
    if preview and form["step"] == "confirm" and (reason := form.parse_reason()) and not form.errors:
        with form.catch_errors():
            previewed = UpdateConfirmation.model_validate(form.values, extra="ignore")
            entry = run_job(model_price.save_model_price(db, price, previewed, admin.name, reason))
            only_unpriced = "true" if context.usage.unpriced_calls else None
            location = context.scope.build_url("/rates/reprice", {"only_unpriced": only_unpriced})
            message = f"Revision {entry.revision} prices new calls of {model or provider}. Past calls are unchanged."
            return build_redirect(location, message)
    return _render_form(request, context, form, preview)


def _render_form(
    request: Request,
    context: _ModelContext,
    form: FormState,
    preview: tuple[CardDiff, UpdateConfirmation] | None = None,
) -> Response:
    card = context.card
    listed_models = card.list_prices.list_model_ids(card.resolve_provider_id(context.current_price.provider))
    values: dict[str, Any] = {
        "form": form,
        "preview": preview,
        "listed_models": listed_models,
        "selection": context.scope.selection,
    }
    differences = DIFFERENCES.paginate_rows(request, preview[0].differences if preview else [])
    return render_page(request, "model_price.html", differences=differences, **vars(context), **values)
