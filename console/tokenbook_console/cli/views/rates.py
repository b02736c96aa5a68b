import sys
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from itertools import groupby
from operator import attrgetter

from tokenbook_console.terminal import output
from tokenbook_console.terminal.output import format_dollars, format_lower_bound, print_csv, print_line, print_table
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.pricing.results import QuoteLine
from tokenbook_ledger.rates import results
from tokenbook_ledger.results import ResultModel

_MAX_ROWS = 40
_CALL_FIELDS = ("tenant", "account", "service_tier", "speed", "region", "price_context")
_COMPARISON_COLUMNS = ("calls", "changed", "before", "after", "change")
_SECTION_TITLES = frozendict(supplement="Supplement", list="List prices")
_ENTRY_MARKS = frozendict(changed="~", removed="-", added="+")
_REQUIRED_KEYS = ("names", "per", "source")
_DESCRIPTIVE_KEYS = ("names", "context_window", "note", "source", "checked")


def print_rows_csv(rows: Sequence[ResultModel]) -> None:
    """Print nothing if `rows` is empty. The dimension of a grouped row is the first column."""
    if rows:
        header = [*(rows[0].model_extra or ()), *type(rows[0]).model_fields]
        records = (row.model_dump(mode="json") for row in rows)
        decimal_columns = [name for name in type(rows[0]).model_fields if name.endswith(("_usd", "_percent"))]
        print_csv(header, ([record[name] for name in header] for record in records), decimal_columns)


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp:%F %T}".removesuffix(" 00:00:00")


def _format_card_title(summary: results.CardSummary) -> str:
    return f"{summary.card} ({', '.join(filter(None, [summary.name, summary.list_prices]))})"


def print_revisions(result: results.RateRevisionList) -> None:
    header = ["revision", "kind", "card", "list prices", "calls from", "to", "change", "recorded", "by", "reason"]
    print_table(header, map(_format_revision, result.revisions), right_aligned={"revision", "change"})
    print_line(f"New calls are priced by {result.current}. Times are UTC.")
    if not all(entry.finished for entry in result.revisions):
        print_line("Totals mix old and new prices until `tokenbook rates reprice --resume` finishes.")


def _format_revision(entry: results.RateRevisionStatus) -> list[object]:
    kind = entry.kind if entry.finished else f"{entry.kind} (unfinished)"
    start = "" if entry.kind == "first" else format_timestamp(entry.start)
    end = "" if entry.kind in ("first", "apply") else format_timestamp(entry.end)
    change = "" if entry.previewed_change_usd is None else format_dollars(entry.previewed_change_usd)
    audit = format_timestamp(entry.recorded_at), entry.actor, entry.reason
    return [entry.revision, kind, entry.card, entry.list_prices, start, end, change, *audit]


def print_card_text(card: results.CardDetails) -> None:
    """The title goes to standard error, so that redirected output is valid TOML."""
    print(output.escape_control_characters(f"Card {_format_card_title(card)}"), file=sys.stderr)
    for line in (card.text or "# List prices only.").removesuffix("\n").split("\n"):
        print("\t".join(map(output.escape_control_characters, line.split("\t"))))


def print_tariff(tariff: results.TariffDetails) -> None:
    print_line(f"{tariff.priced_as or 'No price'} on card {_format_card_title(tariff)}")
    rows = [
        [rate.unit, _format_rate(rate.usd, rate.per, rate.discount_percent), _format_rate_source(rate)]
        for rate in tariff.rates
    ]
    if rows:
        print_table(["unit", "rate", "source"], rows)
    _print_price_basis(tariff)


def _format_rate_source(rate: results.TariffRate) -> str:
    return "own" if rate.own else "list" if rate.is_confirmed else "list, unconfirmed"


def print_explanation(explanation: results.CostExplanation) -> None:
    model = f"{explanation.provider} {explanation.model}".strip()
    labels = [f"{name} {value}" for name in _CALL_FIELDS if (value := getattr(explanation, name))]
    print_line(", ".join([f"{model} at {format_timestamp(explanation.ts)} UTC", *labels]))
    if entry := explanation.revision:
        audit = f"{entry.kind} by {entry.actor}: {entry.reason}"
        print_line(f"Card {explanation.rate_card}, revision {entry.revision} ({audit})")
    if explanation.lines and explanation.priced_as:
        print_line(f"Priced as {explanation.priced_as}")
    print_line()
    header = ["unit", "quantity", "", "rate", " ", "cost", "source"]
    footer = ["billed", "", "", "", "", format_dollars(explanation.billed_cost_usd, 12), ""]
    print_table(header, map(_format_quote_line, explanation.lines), {"quantity", "cost"}, footer)
    if explanation.estimated_cost_usd is not None:
        print_line(f"Estimated in addition, and not billed: {format_dollars(explanation.estimated_cost_usd, 12)}")
    _print_price_basis(explanation)


def _format_quote_line(line: QuoteLine) -> list[str]:
    rate = "no rate" if line.rate_usd is None else _format_rate(line.rate_usd, line.per, line.discount_percent)
    return [line.unit, f"{line.quantity:,f}", "x", rate, "=", format_dollars(line.cost_usd, 12), line.source]


def _format_rate(usd: Decimal, per: int, discount_percent: Decimal) -> str:
    discount = f" {'less' if discount_percent > 0 else 'plus'} {abs(discount_percent):f}%" if discount_percent else ""
    return f"${usd:f} {'each' if per == 1 else f'per {per:,}'}{discount}"


def _print_price_basis(result: results.TariffDetails | results.CostExplanation) -> None:
    print_line()
    print_line(f"Basis {result.price_basis}:")
    for note in result.notes:
        print_line(f"  {note}")


def describe_application(entry: results.RateRevision | None) -> str:
    if entry is None:
        return "This card is already the current card. Nothing was written."
    return f"Applied as revision {entry.revision}, for calls from {format_timestamp(entry.start)} UTC."


def print_card_diff(diff: results.CardDiff) -> None:
    """Print every difference in own entries, and up to `_MAX_ROWS` entries of the supplement and of the list."""
    print_line(f"From {_format_card_title(diff.before)}")
    print_line(f"To   {_format_card_title(diff.after)}")
    header = list(results.CardDifference.model_fields)
    if own_rows := [row for row in diff.differences if row.section not in _SECTION_TITLES]:
        print_table(header, [[getattr(row, name) for name in header] for row in own_rows])
    for section, title in _SECTION_TITLES.items():
        if rows := [row for row in diff.differences if row.section == section]:
            _print_diff_section(title, [list(group) for _, group in groupby(rows, attrgetter("subject"))])
    if not diff.differences:
        print_line("No price differs.")
    for warning in diff.warnings:
        print_line(f"Note: {warning}")


def _print_diff_section(title: str, entries: list[list[results.CardDifference]]) -> None:
    """Each of `entries` has the differences of one subject."""
    counts = Counter(map(_classify_entry, entries))
    print_line()
    print_line(f"{title}: {', '.join(f'{counts[kind]:,} {kind}' for kind in _ENTRY_MARKS if counts[kind])}")
    entries = sorted(entries, key=lambda rows: list(_ENTRY_MARKS).index(_classify_entry(rows)))
    for rows in entries[:_MAX_ROWS]:
        kind = _classify_entry(rows)
        print_line(f"{_ENTRY_MARKS[kind]} {rows[0].subject}")
        if kind == "changed":
            lines = [f"{row.key}: {row.before or '(none)'} -> {row.after or '(none)'}" for row in rows]
        else:
            values = {row.key: row.before or row.after for row in rows}
            prices = ", ".join(f"{key} {value}" for key, value in values.items() if key not in _DESCRIPTIVE_KEYS)
            lines = [prices, f"{values['note']} Source: {values['source']}" if "source" in values else ""]
        for line in filter(None, lines):
            print_line(f"    {line}")
    if len(entries) > _MAX_ROWS:
        print_line(f"And {len(entries) - _MAX_ROWS:,} more. To see all, preview with --format csv.")


def _classify_entry(rows: list[results.CardDifference]) -> str:
    """Every model, unit and supplement entry has one of `_REQUIRED_KEYS`, which is absent only if the entry is."""
    row = next((row for row in rows if row.key in _REQUIRED_KEYS), None)
    return "added" if row and row.before is None else "removed" if row and row.after is None else "changed"


def describe_repricing(preview: results.RepricePreview) -> str:
    confirm, lost_count = preview.confirm, preview.total.newly_unpriced
    period = f"{format_timestamp(confirm.start)} to {format_timestamp(confirm.end)} UTC"
    change = f"by {format_dollars(confirm.previewed_change_usd)}, under card {confirm.previewed_card}"
    loss = f", leaving {format_count(lost_count, 'priced call')} unpriced"
    return f"the recorded cost of calls from {period} {change}{loss if lost_count else ''}"


def print_comparison(comparison: results.PriceComparison) -> None:
    by, total, row_count = comparison.by, comparison.total, len(comparison.rows)
    rows = [_format_sums(row[by] or "(none)", row) for row in comparison.rows[:_MAX_ROWS]]
    print_table([by, *_COMPARISON_COLUMNS], rows, _COMPARISON_COLUMNS, _format_sums("total", total))
    if row_count > _MAX_ROWS:
        print_line(f"These are the {_MAX_ROWS} largest changes of {row_count:,}. The total and --format csv cover all.")
    before, after = total.unpriced_before, total.unpriced_after
    if before or after:
        print_line(f"Unpriced calls, which the costs exclude: {before:,} before, {after:,} after.")
    if after:
        print_line("To price them, `rates update` or `rates apply` their rates, then `rates reprice --unpriced`.")
    if total.approximate_after:
        print_line(f"Calls with an approximate price afterwards: {total.approximate_after:,}.")


def _format_sums(label: str, sums: results.PriceComparisonSums) -> list[str]:
    costs = (
        _format_cost(sums.cost_before_usd, sums.unpriced_before, sums.cost_before_is_partial),
        _format_cost(sums.cost_after_usd, sums.unpriced_after, sums.cost_after_is_partial),
    )
    change = sums.pricing_after.replace("_", " ") if sums.change_usd is None else format_dollars(sums.change_usd)
    return [label, f"{sums.calls:,}", f"{sums.changed_events:,}", *costs, change]


def _format_cost(usd: Decimal | None, unpriced_count: int, is_partial: bool) -> str:
    return "unpriced" if usd is None or (unpriced_count and not usd) else format_lower_bound(usd, is_partial)
