import sys
from collections.abc import Iterable, Sequence

from tokenbook_console.terminal.output import escape_control_characters, print_csv
from tokenbook_ledger.results import ResultModel


def print_csv_with_notes(
    key_columns: Sequence[str], value_columns: Sequence[str], rows: Iterable[ResultModel], notes: Iterable[str]
) -> None:
    """`value_columns` must have no user text, because they are not escaped. `notes` go to standard error."""
    header = [*key_columns, *value_columns]
    records = (row.model_dump(mode="json") for row in rows)
    print_csv(header, ([record[name] for name in header] for record in records), value_columns)
    for note in notes:
        print(escape_control_characters(note), file=sys.stderr)
