from collections.abc import Iterable, Mapping

from tokenbook_console.terminal.output import OutputFormat, print_csv, print_json, print_line, print_table
from tokenbook_ledger.corrections import results
from tokenbook_ledger.formatting import format_amount, format_cost, format_count
from tokenbook_schemas.event import EARLIEST_TS

_TOTAL_COLUMNS = ("Events", "Cost before", "Cost after")
_LIST_COLUMNS = (
    "No.",
    "Recorded (UTC)",
    "By",
    "Kind",
    "Where",
    "Set",
    "Calls (UTC)",
    "Events",
    "Cost",
    "Change",
    "Reason",
)


def print_retag_preview(preview: results.RetagPreview, output_format: OutputFormat) -> None:
    if not preview.rows:
        return
    names = list(preview.rows[0].labels)
    groups: list[tuple[Iterable[str], results.RetagTotals]] = [
        ([row.labels[name] or "(none)" for name in names], row) for row in preview.rows
    ]
    padding = [""] * (len(names) - 1)
    if preview.other:
        groups.append((["(other)", *padding], preview.other))
    if output_format == OutputFormat.csv:
        fields = list(results.RetagTotals.model_fields)
        rows = ([*labels, *map(totals.model_dump(mode="json").get, fields)] for labels, totals in groups)
        print_csv([*names, *fields], rows, fields)
        return
    print_line(f"Calls {_format_period(preview)} UTC, by their current labels:")
    rows = ([*labels, *_format_totals(totals)] for labels, totals in groups)
    print_table([*names, *_TOTAL_COLUMNS], rows, _TOTAL_COLUMNS, ["Total", *padding, *_format_totals(preview.total)])


def describe_retag(preview: results.RetagPreview, labels: Mapping[str, str]) -> str:
    text = f"Set {_format_pairs(labels)} on {format_count(preview.total.events, 'event')}"
    change_usd = preview.total.new_cost_usd - preview.total.old_cost_usd
    return f"{text}, and change their cost by {format_amount(change_usd, signed=True)}" if change_usd else text


def describe_erasure(preview: results.ErasurePreview) -> str:
    return f"The user has {format_count(preview.events, 'event')}. The tenant keeps their cost."


def print_corrections(result: results.CorrectionList, output_format: OutputFormat) -> None:
    if output_format == OutputFormat.json:
        print_json(result)
    elif output_format == OutputFormat.csv:
        fields = list(results.CorrectionRecord.model_fields)
        rows = (
            row.model_dump(mode="json") | {"where": _format_pairs(row.where), "set": _format_pairs(row.set)}
            for row in result.rows
        )
        print_csv(fields, ([row[name] for name in fields] for row in rows), ("cost_usd", "change_usd"))
    elif not result.rows:
        print_line("No retag or erasure is recorded.")
    else:
        print_table(_LIST_COLUMNS, map(_format_record, result.rows), ("No.", "Events", "Cost", "Change"))
        for line in [
            *list_warnings(result.rows),
            *["Older corrections are omitted. Raise --limit."] * result.truncated,
        ]:
            print_line(line)


def list_warnings(records: Iterable[results.CorrectionRecord]) -> list[str]:
    warnings = []
    for record in records:
        if not record.is_finished:
            warnings.append(f"Correction {record.revision} is unfinished. Run `tokenbook corrections resume`.")
        if record.expired_before:
            calls = f"calls before {record.expired_before:%F %R} UTC"
            warnings.append(f"Correction {record.revision} did not change {calls}, because they expired first.")
    return warnings


def _format_record(row: results.CorrectionRecord) -> list[object]:
    return [
        *(row.revision, f"{row.recorded_at:%F %T}", row.actor, row.kind),
        *(_format_pairs(row.where), _format_pairs(row.set), _format_period(row), f"{row.events:,}"),
        *(format_amount(row.cost_usd), format_amount(row.change_usd, signed=True), row.reason),
    ]


def _format_totals(totals: results.RetagTotals) -> list[str]:
    old_cost = format_cost(totals.old_cost_usd, totals.old_partial_events > 0)
    return [f"{totals.events:,}", old_cost, format_cost(totals.new_cost_usd, totals.new_partial_events > 0)]


def _format_period(item: results.RetagPreview | results.CorrectionRecord) -> str:
    return f"from {item.start:%F %R} until {item.end:%F %R}" if item.start > EARLIEST_TS else f"before {item.end:%F %R}"


def _format_pairs(pairs: Mapping[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in pairs.items())
