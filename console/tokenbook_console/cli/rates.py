import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated
from uuid import UUID

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client, quote_path_segment
from tokenbook_console.cli.jobs import (
    NOT_CONFIRMED_MESSAGE,
    REASON_HELP,
    ReasonOption,
    YesOption,
    check_reason,
    confirm_on_terminal,
    print_outcome,
    read_reason,
    run_job,
)
from tokenbook_console.cli.price_source import read_price_source
from tokenbook_console.cli.spend import FromOption, ToOption, WhereOption, parse_filters
from tokenbook_console.cli.views import rates as views
from tokenbook_console.terminal.output import FormatOption, OutputFormat, format_dollars, print_json, print_line
from tokenbook_ledger.billing.closing.results import ClosedMonthList
from tokenbook_ledger.config_files import read_text
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.rates import results
from tokenbook_ledger.results import ResultModel
from tokenbook_schemas.limits import MAX_CARD_BYTES

app = typer.Typer(help="Show and change rate cards, and explain prices.", no_args_is_help=True)

_CARD_HELP = "A TOML file, or the name of a stored card."
_NEW_CARD_HELP = f"{_CARD_HELP} By default, your current rates with the newest list prices."
_SOURCE_HELP = "genai-prices' data.json. By default, it is downloaded from genai-prices.pydantic.dev."
_REPRICE_UNPRICED_HELP = "Also price the unpriced past calls, without asking."
_NEWEST_LIST_HELP = "Use the stored card's own rates with the newest list prices."
_DROP_ENTRIES_HELP = "Apply a card that lacks prices that were entered in the dashboard."
NewCardArgument = Annotated[str | None, typer.Argument(help=_NEW_CARD_HELP)]
CardOption = Annotated[str | None, typer.Option("--card", help=f"{_CARD_HELP} By default, the current card.")]
KeepListPricesOption = Annotated[bool, typer.Option("--keep-list-prices", help="Keep the current card's list prices.")]


@app.command("list")
@inject_api_client
def list_revisions(api: ApiClient, output_format: FormatOption = OutputFormat.table) -> None:
    """Show each revision of the timeline, with its card, period, author and reason."""
    result = api.get(results.RateRevisionList, "/v1/rates")
    _print_result(result, output_format, views.print_revisions, result.revisions)


@app.command("show")
@inject_api_client
def show_card(
    api: ApiClient,
    card: Annotated[str, typer.Argument(help="The name of a stored card.")] = "current",
    provider: Annotated[str | None, typer.Option(help="Show this provider's rates instead of the TOML.")] = None,
    model: str | None = None,
    tier: str | None = None,
    speed: str | None = None,
    region: str | None = None,
    account: str | None = None,
    price_context: Annotated[str | None, typer.Option(help="For example, completion_window=2h.")] = None,
    input_tokens: Annotated[int | None, typer.Option(min=0, help="Selects the context tier.")] = None,
    timestamp: Annotated[str | None, typer.Option("--at", help="A date or time; by default, now.")] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Print a card's TOML, or its rates for one model."""
    labels = {"model": model, "tier": tier, "speed": speed, "region": region, "account": account}
    params = labels | {"price_context": price_context, "input_tokens": input_tokens, "at": timestamp}
    path = f"/v1/rates/cards/{quote_path_segment(card)}"
    if provider:
        tariff = api.get(results.TariffDetails, f"{path}/tariff", {"provider": provider} | params)
        _print_result(tariff, output_format, views.print_tariff, tariff.rates)
    elif any(value is not None for value in params.values()) or output_format == OutputFormat.csv:
        raise UserError("These options require --provider.")
    else:
        _print_result(api.get(results.CardDetails, path), output_format, views.print_card_text, csv_rows=())


@app.command("diff")
@inject_api_client
def diff_card(
    api: ApiClient,
    card: NewCardArgument = None,
    against: Annotated[str, typer.Option(help="The name of a stored card.")] = "current",
    keep_list_prices: KeepListPricesOption = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Validate a card, and show what applying it would change."""
    body = _build_card_fields(card, keep_list_prices) | {"against": against}
    diff = api.post(results.CardDiff, "/v1/rates/diff", body)
    _print_result(diff, output_format, views.print_card_diff, diff.differences)


@app.command("apply")
@inject_api_client
def apply_card(
    api: ApiClient,
    reason: Annotated[str, typer.Option(help=REASON_HELP)],
    card: NewCardArgument = None,
    keep_list_prices: KeepListPricesOption = False,
    drop_entries: Annotated[bool, typer.Option("--drop-dashboard-entries", help=_DROP_ENTRIES_HELP)] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Price future calls with this card. Past calls keep their prices."""
    body = _build_card_fields(card, keep_list_prices) | {"reason": reason, "drop_dashboard_entries": drop_entries}
    result = run_job(api, results.CardApplyResult, "apply", body, "Applying")
    _print_result(result, output_format, views.print_card_diff, result.differences)
    if output_format == OutputFormat.table:
        print_line(views.describe_application(result.revision))


@app.command("explain")
@inject_api_client
def explain_event(api: ApiClient, event_id: UUID, output_format: FormatOption = OutputFormat.table) -> None:
    """Show one event's cost as quantity x rate, line by line."""
    explanation = api.get(results.CostExplanation, f"/v1/rates/explain/{event_id}")
    _print_result(explanation, output_format, views.print_explanation, explanation.lines)


@app.command("what-if")
@inject_api_client
def price_what_if(
    api: ApiClient,
    start: FromOption = None,
    end: ToOption = None,
    card: CardOption = None,
    provider: Annotated[str | None, typer.Option(help="Price the calls as if this provider had served them.")] = None,
    model: Annotated[str | None, typer.Option(help="Price the same token counts at this model's rates.")] = None,
    where: WhereOption = None,
    by: Annotated[str, typer.Option(help="One field or tags.NAME.")] = "tenant",
    keep_list_prices: KeepListPricesOption = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Price past usage under another card or model. Writes nothing."""
    query = {"from": start, "to": end, "provider": provider, "model": model, "where": parse_filters(where), "by": by}
    body = _build_card_fields(card, keep_list_prices) | query
    comparison = run_job(api, results.PriceComparison, "what-if", body, "Pricing")
    _print_result(comparison, output_format, views.print_comparison, comparison.rows)


@app.command("reprice")
@inject_api_client
def reprice_events(
    api: ApiClient,
    start: FromOption = None,
    end: ToOption = None,
    card: CardOption = None,
    unpriced: Annotated[bool, typer.Option("--unpriced", help="Re-price only the calls that have no price.")] = False,
    reason: ReasonOption = None,
    yes: YesOption = False,
    resume: Annotated[bool, typer.Option("--resume", help="Only finish an interrupted re-pricing.")] = False,
    keep_list_prices: KeepListPricesOption = False,
    newest_list_prices: Annotated[bool, typer.Option("--newest-list-prices", help=_NEWEST_LIST_HELP)] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Preview new prices for past calls by tenant, and write them after confirmation."""
    if resume:
        if start or end or card or unpriced:
            raise UserError("--resume finishes a re-pricing that is already confirmed, so it takes no period or card.")
        revisions = run_job(api, results.RepriceResumeResult, "resume", None, "Writing").resumed
        print_line(f"Finished revision {', '.join(map(str, revisions))}." if revisions else "Nothing was unfinished.")
        return
    check_reason(yes, reason)
    body = _build_card_fields(card, keep_list_prices) | {"from": start, "to": end, "only_unpriced": unpriced}
    body["newest_list_prices"] = newest_list_prices
    preview = run_job(api, results.RepricePreview, "reprice/preview", body, "Previewing")
    if output_format != OutputFormat.json:
        _print_result(preview, output_format, views.print_comparison, preview.rows)
    _print_closed_months(api, preview, output_format)

    entry = None
    if not preview.total.changed_events:
        print_outcome("No price would change, so nothing was written.", output_format)
    elif yes or confirm_on_terminal(f"Change {views.describe_repricing(preview)}?"):
        entry = _write_repricing(api, body | {"reason": reason or read_reason()}, preview, output_format)
    else:
        print_outcome(NOT_CONFIRMED_MESSAGE, output_format)
    if output_format == OutputFormat.json:
        print_json(dict(preview) | {"revision": entry})


@app.command("update")
@inject_api_client
def update_list_prices(
    api: ApiClient,
    source: Annotated[str | None, typer.Argument(metavar="[URL or FILE]", help=_SOURCE_HELP)] = None,
    reason: ReasonOption = None,
    yes: YesOption = False,
    reprice_unpriced: Annotated[bool, typer.Option("--reprice-unpriced", help=_REPRICE_UNPRICED_HELP)] = False,
    allow_older: Annotated[bool, typer.Option("--allow-older", help="Accept a list with fewer prices.")] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Adopt newer list prices from genai-prices' published data. Past calls keep their prices."""
    check_reason(yes, reason)
    name, document = read_price_source(source)
    body = {"source": name, "document": document, "allow_older": allow_older}
    preview = api.post(results.UpdatePreview, "/v1/rates/update/preview", body)
    if output_format == OutputFormat.table:
        print_line(f"Read {name}, sha256 {preview.sha256}")
    if output_format != OutputFormat.json:
        _print_result(preview, output_format, views.print_card_diff, preview.differences)

    entry = repricing = None
    if not preview.differences:
        print_outcome("The list prices are up to date, so nothing was written.", output_format)
    elif yes or confirm_on_terminal("Price new calls with these list prices?"):
        reason = reason or read_reason()
        body |= preview.confirm.model_dump(mode="json") | {"reason": reason}
        entry = run_job(api, results.CardApplyResult, "update", body, "Applying").revision
        print_outcome(views.describe_application(entry), output_format)
    else:
        print_outcome(NOT_CONFIRMED_MESSAGE, output_format)
    # A repeated `--yes --reprice-unpriced` completes a run that was interrupted after the update.
    if reason and (entry or (yes and reprice_unpriced)):
        repricing = _reprice_unpriced_calls(
            api, reason, output_format, is_confirmed=reprice_unpriced, may_prompt=not yes
        )
    if output_format == OutputFormat.json:
        print_json(dict(preview) | {"revision": entry, "repricing": repricing})


def _reprice_unpriced_calls(
    api: ApiClient, reason: str, output_format: OutputFormat, *, is_confirmed: bool, may_prompt: bool
) -> results.RateRevision | None:
    """Preview the current card's prices for the unpriced calls. Return the revision if they are written."""
    body: dict[str, object] = {"only_unpriced": True}
    preview = run_job(api, results.RepricePreview, "reprice/preview", body, "Previewing")
    if not preview.total.changed_events:
        return None
    calls = format_count(preview.total.changed_events, "unpriced call")
    offer = f"These list prices can price {calls}, adding {format_dollars(preview.confirm.previewed_change_usd)}."
    print_outcome(offer, output_format)
    if output_format == OutputFormat.table:
        views.print_comparison(preview)
    _print_closed_months(api, preview, output_format)
    if is_confirmed or (may_prompt and confirm_on_terminal("Re-price them?")):
        return _write_repricing(api, body | {"reason": reason}, preview, output_format)
    print_outcome("To price them, run `tokenbook rates reprice --unpriced`.", output_format)
    return None


def _print_closed_months(api: ApiClient, preview: results.RepricePreview, output_format: OutputFormat) -> None:
    closed_months = {closed.month for closed in api.get(ClosedMonthList, "/v1/statements").months}
    if months := ", ".join(month for month in preview.changed_months if month in closed_months):
        message = f"This changes closed months: {months}. Their statements keep their amounts, and list an adjustment."
        print_outcome(message, output_format)


def _write_repricing(
    api: ApiClient, body: dict[str, object], preview: results.RepricePreview, output_format: OutputFormat
) -> results.RateRevision:
    body = body | preview.confirm.model_dump(mode="json")
    entry = run_job(api, results.RepriceResult, "reprice", body, "Writing").revision
    print_outcome(f"Revision {entry.revision} changed {views.describe_repricing(preview)}.", output_format)
    return entry


def is_stored_card_name(card: str) -> bool:
    """An existing file with that name has precedence."""
    return bool(re.fullmatch(r"current|[0-9a-fA-F]{4,16}", card)) and not Path(card).exists()


def _build_card_fields(card: str | None, keep_list_prices: bool) -> dict[str, object]:
    if card is None or is_stored_card_name(card):
        return {"card": card, "keep_list_prices": keep_list_prices}
    return {"text": read_text(card, MAX_CARD_BYTES), "file": card, "keep_list_prices": keep_list_prices}


def _print_result[T: ResultModel](
    result: T, output_format: OutputFormat, print_text: Callable[[T], None], csv_rows: Sequence[ResultModel]
) -> None:
    if output_format == OutputFormat.table:
        print_text(result)
    elif output_format == OutputFormat.json:
        print_json(result)
    else:
        views.print_rows_csv(csv_rows)
