import re
import sys
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenbook_console.cli.client import ApiClient, connect_api, quote_path_segment
from tokenbook_console.cli.estimate_review import check_limits, compare_designs
from tokenbook_console.cli.rates import is_stored_card_name
from tokenbook_console.cli.views import estimate as views
from tokenbook_console.estimate.rates import TariffLookup
from tokenbook_console.terminal.output import FormatOption, OutputFormat
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.list_prices import ListPrices
from tokenbook_ledger.rates.results import CardDetails, TariffDetails
lazy from tokenbook_console.estimate.design import estimate
lazy from tokenbook_console.estimate.prompt_file import count_prompt_file
lazy from tokenbook_ledger.pricing.card_file import load_card

app = typer.Typer()

MAX_DESIGNS = 100
# The titles of the help panels.
_SIZES, _PRICES, _REVIEW = "Sizes, in tokens", "Prices", "Code review (exit code 1 over a limit)"
_LEDGER = "Use a ledger's card (by default none is needed)"


def _build_option(panel: str, help_text: str, **options: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel=panel, show_default=False, **options)


@app.command("estimate")
def estimate_design(
    prompt: Annotated[Path | None, _build_option(_SIZES, "A system prompt or JSON request. Sizes add to it.")] = None,
    system: Annotated[int, _build_option(_SIZES, "Instructions.")] = 0,
    tools: Annotated[int, _build_option(_SIZES, "Tool definitions.")] = 0,
    history: Annotated[int, _build_option(_SIZES, "Earlier turns.")] = 0,
    chunk_tokens: Annotated[int, _build_option(_SIZES, "One retrieved chunk.")] = 0,
    k: Annotated[list[str] | None, _build_option(_SIZES, "The number of chunks. To compare several: 4,8,12.")] = None,
    question: Annotated[int, _build_option(_SIZES, "The user's message.")] = 0,
    output: Annotated[int, _build_option(_SIZES, "The reply, with its reasoning.")] = 0,
    cached_prefix: Annotated[
        bool, typer.Option("--cached-prefix", help="System, tools and history hit the cache.", rich_help_panel=_SIZES)
    ] = False,
    model: Annotated[str | None, _build_option(_PRICES, "Such as gpt-4o. By default, the prompt file's.")] = None,
    provider: Annotated[str | None, _build_option(_PRICES, "The biller. By default, the model's vendor.")] = None,
    tier: Annotated[str, _build_option(_PRICES, "A service tier, such as batch.")] = "",
    input_rate: Annotated[str | None, _build_option(_PRICES, "Per million input tokens.", metavar="USD")] = None,
    cached_rate: Annotated[str | None, _build_option(_PRICES, "Per million cached tokens.", metavar="USD")] = None,
    output_rate: Annotated[str | None, _build_option(_PRICES, "Per million output tokens.", metavar="USD")] = None,
    card: Annotated[str | None, _build_option(_PRICES, "A TOML file, or a ledger's card: `current` or an id.")] = None,
    baseline: Annotated[Path | None, _build_option(_REVIEW, "The earlier version of --prompt.")] = None,
    max_increase: Annotated[
        str | None, _build_option(_REVIEW, "The maximum cost increase. With --baseline, 0.", metavar="PERCENT")
    ] = None,
    max_per_1000: Annotated[str | None, _build_option(_REVIEW, "The limit for 1,000 calls.", metavar="USD")] = None,
    data: Annotated[Path | None, _build_option(_LEDGER, "A data directory of `tokenbook up`.")] = None,
    url: Annotated[str | None, _build_option(_LEDGER, "A console; needs TOKENBOOK_TOKEN.")] = None,
    clickhouse: Annotated[str | None, _build_option(_LEDGER, "A ClickHouse URL.")] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Estimate the cost of a design. Compare values of k, or two versions of a prompt."""
    k_values = _parse_k_values(k, chunk_tokens)
    if baseline and not prompt:
        raise UserError("--baseline needs --prompt, the new version.")
    if max_increase and not baseline and len(k_values) == 1:
        raise UserError("--max-increase needs something to compare with: --baseline, or several values of --k.")
    max_increase_percent = _parse_amount("--max-increase", "0" if baseline and max_increase is None else max_increase)
    max_usd = _parse_amount("--max-per-1000", max_per_1000)
    sizes = {"system": system, "tools": tools, "history": history, "question": question, "output": output}
    rates = {"input_rate": input_rate, "cached_rate": cached_rate, "output_rate": output_rate}
    options: dict[str, Any] = {**sizes, **rates, "model": model, "provider": provider, "tier": tier}
    options.update(chunk_tokens=chunk_tokens, cached_prefix=cached_prefix)
    is_stored = card and is_stored_card_name(card)
    if (data or url or clickhouse) and card and not is_stored:
        raise UserError("Pass a card file or a ledger, not both.")
    new_prompt, old_prompt = (count_prompt_file(path, model) if path else None for path in (prompt, baseline))
    with ExitStack() as stack:
        if is_stored or data or url or clickhouse:
            api = stack.enter_context(connect_api(data, url, clickhouse))
            options["card"], options["ledger"] = _fetch_ledger_card(api, card or "current")
        else:
            options["card"] = load_card(card)
        designs = [estimate(prompt=new_prompt, k=k_value, **options) for k_value in k_values]
        baselines = [estimate(prompt=old_prompt, k=k_value, **options) for k_value in k_values] if old_prompt else []

    comparisons = compare_designs(designs, baselines)
    failures = check_limits(comparisons, max_increase_percent, max_usd)
    if output_format == OutputFormat.json:
        views.print_estimates_json(comparisons, failures)
    elif output_format == OutputFormat.csv:
        views.print_estimates_csv(comparisons)
    else:
        views.print_estimates_table(comparisons)
    if failures:
        print(*failures, sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _parse_k_values(arguments: list[str] | None, chunk_tokens: int) -> list[int]:
    words = " ".join(arguments or ()).replace(",", " ").split()
    if chunk_tokens and not words:
        raise UserError("--chunk-tokens needs --k, the number of chunks.")
    if len(words) > MAX_DESIGNS or not all(re.fullmatch(r"\d{1,6}", word) for word in words):
        raise UserError(f"--k takes up to {MAX_DESIGNS} integers, as in --k 4,8,12.")
    return list(dict.fromkeys(map(int, words))) or [0]


def _parse_amount(option: str, text: str | None) -> Decimal | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\$?(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12}) ?%?", text.strip())):
        raise UserError(f"{option} takes a number such as 5 or 2.50, not {text!r}.")
    return Decimal(match[1])


def _fetch_ledger_card(api: ApiClient, name: str) -> tuple[Card, TariffLookup]:
    """The ledger's list prices may differ from those installed here, so the lookup fetches each tariff from it."""
    path = f"/v1/rates/cards/{quote_path_segment(name)}"
    own = api.get(CardDetails, path).own

    def fetch_tariff(provider: str, model: str, tier: str, input_tokens: int) -> TariffDetails:
        params = {"provider": provider, "model": model, "tier": tier, "input_tokens": input_tokens}
        return api.get(TariffDetails, f"{path}/tariff", params)

    return Card(ListPrices.load_installed(), own), fetch_tariff
