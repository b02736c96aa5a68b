"""Parses budgets from JSON Lines, CSV and text fields. Each error names its line, key and cause."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any

from pydantic import ValidationError

from tokenbook_ledger.errors import UserError
from tokenbook_schemas.rule_errors import describe_entry_error, list_errors
from tokenbook_schemas.rules import RESERVED_PREFIX, SCOPE_KEYS, Budget

MAX_BUDGETS_PER_REQUEST = 100_000
MAX_REQUEST_BYTES = 32 * 2**20
_MAX_ERRORS = 20
_CSV_DELIMITERS = ",;\t"
_LIST_KEYS = ("thresholds", "channels")
_INTEGER_KEYS = ("thresholds", "billing_day")

type Record = tuple[int, Mapping[str, Any] | str]
"""A line number, and the line's keys and values or the reason why it cannot be parsed."""


def parse_request_body(body: bytes) -> dict[int, Budget]:
    """Return the budgets of a JSON Lines `body` by line number, or raise `UserError`."""
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError("The body is not UTF-8 text.") from None
    records = iter_json_records(text)
    budgets = dict(iter_budgets(islice(records, MAX_BUDGETS_PER_REQUEST)))
    if next(records, None):
        raise UserError(f"A request has at most {MAX_BUDGETS_PER_REQUEST:,} budgets. Send them in smaller parts.")
    return budgets


def iter_records(text: str) -> Iterator[Record]:
    """Parse `text` as JSON Lines if it starts with a bracket, and otherwise as CSV."""
    return iter_json_records(text) if re.match(r"\s*[{\[]", text) else _iter_csv_records(text)


def iter_json_records(text: str) -> Iterator[Record]:
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_build_object)
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line)
        except UserError as error:
            record = str(error)
        except ValueError, ArithmeticError, RecursionError:
            record = None
        else:
            record = record if isinstance(record, dict) else None
        yield line_number, "the line is not a JSON object. Write one budget on each line." if record is None else record


def parse_text_fields(fields: Mapping[str, str]) -> dict[str, Any]:
    """Convert CSV cells, form fields or options to the values of `Budget`. An empty field takes the default."""
    values: dict[str, Any] = {}
    for key, untrimmed in fields.items():
        if not (text := untrimmed.strip()):
            continue
        parts = [part.strip() for part in re.split(r"[,;]", text)] if key in _LIST_KEYS else [text]
        items = [int(part) if key in _INTEGER_KEYS and re.fullmatch(r"[0-9]{1,9}", part) else part for part in parts]
        values[key] = items[0] if key not in _LIST_KEYS else [] if text == "none" else items
    return values


def iter_budgets(records: Iterable[Record]) -> Iterator[tuple[int, Budget]]:
    """Yield each valid budget with its line number. Then raise `UserError` if a record is invalid, or none exists."""
    errors: list[tuple[int, str]] = []
    lines_by_name: dict[str, int] = {}
    lines_by_scope: dict[tuple[str | None, ...], int] = {}
    for line, record in records:
        try:
            budget = validate_budget(record)
        except UserError as error:
            errors += [(line, cause) for cause in str(error).split("\n")]
        else:
            scope = (budget.period, budget.tenant, budget.feature, budget.user_id)
            if (first_line := lines_by_name.setdefault(budget.name, line)) != line:
                errors.append((line, f"name: line {first_line} has the same name."))
            elif (first_line := lines_by_scope.setdefault(scope, line)) != line:
                errors.append((line, f"period: line {first_line} has the same scope and period."))
            yield line, budget
        if len(errors) >= _MAX_ERRORS:
            break
    raise_line_errors(errors)
    if not lines_by_name:
        raise UserError("The input has no budget.")


def validate_budget(record: Mapping[str, Any] | str) -> Budget:
    """Raise `UserError` with one line for each invalid key."""
    if isinstance(record, str):
        raise UserError(record)
    try:
        budget = Budget.model_validate(record)
    except ValidationError as validation_error:
        errors = list_errors(validation_error)
        causes = (describe_entry_error(error, next(iter(error["loc"]), None), Budget) for error in errors)
        raise UserError("\n".join(dict.fromkeys(causes))) from None
    if budget.name.startswith(RESERVED_PREFIX):
        raise UserError(f"name: the prefix {RESERVED_PREFIX} is reserved for the built-in alerts.")
    return budget


def raise_line_errors(errors: Iterable[tuple[int, str]]) -> None:
    """Raise `UserError` with the first of `errors`, if there is any. Line 0 is a budget that is not from a file."""
    if messages := [f"Line {line}, {cause}" if line else cause for line, cause in islice(errors, _MAX_ERRORS)]:
        raise UserError("\n".join(messages))


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise UserError("the line has the same key twice.")
    return record


def _iter_csv_records(text: str) -> Iterator[Record]:
    delimiter = max(_CSV_DELIMITERS, key=text[:1000].lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in next(rows, [])]
        if header and ("name" not in header or any(header.count(name) > 1 for name in header if name)):
            yield reader.line_num, "a CSV file must start with a header of distinct keys, such as name,tenant,period."
            return
        for row in rows:
            yield reader.line_num, _build_csv_record(header, row)
    except csv.Error as error:
        yield reader.line_num, f"the line is not valid CSV: {error}."


def _build_csv_record(header: list[str], row: list[str]) -> Mapping[str, Any] | str:
    if "".join(row[len(header) :]).strip():
        return f"the line has {len(row)} cells, but the header has {len(header)}. Quote a cell that has a delimiter."
    record = parse_text_fields(dict(zip(header, row, strict=False)))
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", record.get("limit_usd", "")):
        return "limit_usd: the point could separate thousands. Omit it, or add a fourth decimal place."
    if (scope_columns := [key for key in SCOPE_KEYS if key in header]) and record.keys().isdisjoint(SCOPE_KEYS):
        return f"{scope_columns[0]}: every scope cell is empty. Set a budget for the whole ledger separately."
    return record
