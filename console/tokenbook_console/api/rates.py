"""Routes for rate cards and re-pricing. A job streams its progress before its result if the client accepts NDJSON."""

from uuid import UUID

from fastapi import APIRouter, Request

from tokenbook_console.api.context import Admin, Caches, Db, Reader, TenantReader
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.jobs import JobResponse, describe_job, respond_with_job
from tokenbook_ledger.periods import parse_timestamp
from tokenbook_ledger.pricing.tariff import TariffKey
from tokenbook_ledger.rates import changes, diff, preview, queries, requests, results, update
from tokenbook_schemas.event import Label

router = APIRouter(prefix="/v1/rates", tags=["rates"])

_UNKNOWN_CARD = frozendict({404: "The name does not identify exactly one stored card."})
_CARD_ERRORS = _UNKNOWN_CARD | {400: "The card is invalid."}
_WHAT_IF_ERRORS = _UNKNOWN_CARD | {400: "The card, the period or a field is invalid."}
_UPDATE_ERRORS = frozendict({400: "An invalid or older document, invalid own rates under it, or a stale preview."})
_REPRICE_ERRORS = _UNKNOWN_CARD | {400: "An invalid card or period, an unfinished revision, or a stale preview."}


@router.get("")
def list_revisions(_: Reader, db: Db) -> results.RateRevisionList:
    """The timeline, which is also the audit trail."""
    return queries.query_revisions(db)


@router.get("/impact")
def get_list_price_impact(_: Reader, caches: Caches) -> results.ListPriceImpact:
    """How the newest list prices would change stored costs, for example after an upgrade. Cached for ten minutes."""
    return caches.list_price_impact.load_impact()


@router.get("/cards/{card}", responses=describe_errors(_UNKNOWN_CARD))
def get_card(_: Reader, db: Db, card: str) -> results.CardDetails:
    """`card` is a card's id, a prefix of the id, or `current`."""
    return queries.query_card(db, card)


@router.get("/cards/{card}/tariff", responses=describe_errors(_UNKNOWN_CARD | {400: "`at` is not a timestamp."}))
def get_tariff(
    _: Reader,
    db: Db,
    card: str,
    provider: Label,
    model: Label = "",
    tier: Label = "",
    speed: Label = "",
    region: Label = "",
    account: Label = "",
    price_context: Label = "",
    input_tokens: int = 0,
    at: str | None = None,
) -> results.TariffDetails:
    """The card's rates for a call with these parameters."""
    key = TariffKey(provider, model, model, tier, speed, region, account, price_context)
    return queries.query_tariff(db, card, key, parse_timestamp(at, "`at`") if at else None, input_tokens)


@router.get("/explain/{event_id}", responses=describe_errors({404: "No event that the token can read has this id."}))
def explain_event(reader: TenantReader, db: Db, event_id: UUID) -> results.CostExplanation:
    """An event's cost as one line per unit: quantity x rate = cost."""
    return queries.explain_event_cost(db, event_id, reader.tenant)


@router.post("/diff", responses=describe_errors(_CARD_ERRORS))
def diff_card(_: Reader, db: Db, body: requests.DiffRequest) -> results.CardDiff:
    """What `apply` would change. Writes nothing."""
    return diff.diff_card(db, body)


@router.post("/apply", **describe_job(results.CardApplyResult, _CARD_ERRORS))
def apply_card(admin: Admin, db: Db, body: requests.ApplyRequest, request: Request) -> JobResponse:
    """Prices calls with the card from now on. `revision` is null if it was already the current card."""
    return respond_with_job(request, changes.apply_card(db, body, admin.name))


@router.post("/update/preview", responses=describe_errors(_UPDATE_ERRORS))
def preview_update(_: Admin, db: Db, body: requests.UpdateRequest) -> results.UpdatePreview:
    """What adopting the uploaded list prices would change. Writes nothing."""
    return update.preview_update(db, body)


@router.post("/update", **describe_job(results.CardApplyResult, _UPDATE_ERRORS))
def update_list_prices(admin: Admin, db: Db, body: requests.ConfirmUpdateRequest, request: Request) -> JobResponse:
    """Prices calls with the previewed list prices from now on. `revision` is null if no price differs."""
    return respond_with_job(request, update.update_list_prices(db, body, admin.name))


@router.post("/what-if", **describe_job(results.PriceComparison, _WHAT_IF_ERRORS))
def price_what_if(_: Reader, db: Db, body: requests.WhatIfRequest, request: Request) -> JobResponse:
    """The cost of stored usage under another card, provider or model. Writes nothing."""
    return respond_with_job(request, preview.preview_what_if(db, body))


@router.post("/reprice/preview", **describe_job(results.RepricePreview, _REPRICE_ERRORS))
def preview_repricing(_: Reader, db: Db, body: requests.RepriceRequest, request: Request) -> JobResponse:
    """The change in cost by tenant. Writes nothing."""
    return respond_with_job(request, preview.preview_repricing(db, body))


@router.post("/reprice", **describe_job(results.RepriceResult, _REPRICE_ERRORS))
def reprice_events(admin: Admin, db: Db, body: requests.ConfirmRepriceRequest, request: Request) -> JobResponse:
    """Writes the previewed prices, unless the rates changed after the preview."""
    return respond_with_job(request, changes.reprice_events(db, body, admin.name))


@router.post("/resume", **describe_job(results.RepriceResumeResult, {}))
def resume_repricing(_: Admin, db: Db, request: Request) -> JobResponse:
    """Finishes the revisions that a crash or a lost connection interrupted."""
    return respond_with_job(request, changes.resume_repricing(db))
