"""Parses numbers in spreadsheet formats. The decimal mark, a point or a comma, is detected from the whole file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.errors import UserError

DECIMAL_DTYPE = pl.Decimal(38, 18)
MAX_ABSOLUTE_VALUE = 10**15
_BLANK_VALUES = ["", "-", "--", "null", "n/a", "na", "none"]
_PLAIN_NUMBER_PATTERN = r"^-?\d*(\.\d+)?$"
_AMOUNT_WITH_UNITS_PATTERN = (
    r"^(?<sign>[-+(\u2212\s]*)(?<prefix>[\p{Sc}\p{L}]+(?:\. )?)?\s*(?<number>[-+(\u2212]?\d(?:.*\d)?[)-]?)"
    r"\s*(?<suffix>[\p{Sc}\p{L}]+\.?)?(?<end>\)?)$"
)
_DECIMAL_POINT_PATTERN = r"^[-+]?((\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?|\.\d+)(e[-+]?\d+)?$"
_DECIMAL_COMMA_PATTERN = r"^[-+]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)(e[-+]?\d+)?$"


class _Cell(NamedTuple):
    field_name: str
    text: str


def _normalize_number_text(cells: pl.Series) -> pl.Series:
    """Remove dollar signs and spaces, and rewrite `(5)` and `5-` as `-5`. Plain columns take a fast path."""
    if cells.str.contains(_PLAIN_NUMBER_PATTERN).all():
        return cells.replace("-", "")
    text = cells.str.to_lowercase().str.replace_all(r"us\$|usd|[$\s'\u2019]", "").str.replace("\u2212", "-")
    return text.replace(_BLANK_VALUES, "").str.replace(r"^\((.+)\)$|^(.*\d)-$", "-$1$2")


@dataclass
class DecimalMarkDetector:
    """Records the first cell that is invalid with each mark, and the first whose value depends on the mark."""

    invalid_with_point: _Cell | None = None
    invalid_with_comma: _Cell | None = None
    ambiguous_cells: dict[bool, _Cell] = field(default_factory=dict)
    """Keyed by `is_count`."""
    non_numeric_cell: _Cell | None = None

    def scan_column(self, cells: pl.Series, *, is_count: bool) -> None:
        normalized = _normalize_number_text(cells)
        fits_point = normalized.str.contains(_DECIMAL_POINT_PATTERN) | (normalized == "")
        fits_comma = normalized.str.contains(_DECIMAL_COMMA_PATTERN) | (normalized == "")

        def find_first_cell(mask: pl.Series) -> _Cell | None:
            return _Cell(cells.name, cells.filter(mask)[0]) if mask.any() else None

        self.non_numeric_cell = self.non_numeric_cell or find_first_cell(~fits_point & ~fits_comma)
        self.invalid_with_point = self.invalid_with_point or find_first_cell(~fits_point)
        self.invalid_with_comma = self.invalid_with_comma or find_first_cell(~fits_comma)
        if is_count not in self.ambiguous_cells and (cell := find_first_cell(normalized.str.contains(r"[.,]\d"))):
            self.ambiguous_cells[is_count] = cell

    def detect_mark(self, delimiter: str | None, describe_cell: Callable[[str, str], str]) -> str:
        if self.non_numeric_cell:
            raise UserError(f"{describe_cell(*self.non_numeric_cell)} is not a number.")
        if self.invalid_with_point and self.invalid_with_comma:
            raise UserError(
                f"{describe_cell(*self.invalid_with_point)} has a decimal comma,"
                f" and {describe_cell(*self.invalid_with_comma)} has a decimal point. Use only one of them."
            )
        if self.invalid_with_point or self.invalid_with_comma:
            return "," if self.invalid_with_point else "."
        if count_cell := self.ambiguous_cells.get(True):
            return "," if "." in count_cell.text else "."
        amount_cell = self.ambiguous_cells.get(False)
        if amount_cell and (delimiter == ";" or "," in amount_cell.text):
            raise UserError(
                f"{describe_cell(*amount_cell)} is ambiguous: it may have a thousands separator or a decimal mark."
                " Save the amounts with two decimals, or with four or more."
            )
        return "."


def split_cell_units(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return `cells` without the signs and words around their numbers, and those units, separated by a space."""
    if not cells.str.contains(r"[^\d.,eE+-]|^[eE]|[eE]$").any():
        return cells, pl.repeat("", len(cells), eager=True)
    parts = cells.str.extract_groups(_AMOUNT_WITH_UNITS_PATTERN).struct.unnest().fill_null("")
    amounts = (parts["sign"] + parts["number"] + parts["end"]).zip_with(parts["number"] != "", cells)
    return amounts.alias(cells.name), parts["prefix"] + " " + parts["suffix"]


def parse_decimals(cells: pl.Series, mark: str, describe_cell: Callable[[str, str], str]) -> pl.Series:
    """Parse `cells` exactly to 18 decimal places. A blank cell becomes null."""
    thousands_separator = "." if mark == "," else ","
    text = _normalize_number_text(cells).str.replace_all(thousands_separator, "", literal=True).str.replace(",", ".")
    numbers = text.cast(DECIMAL_DTYPE, strict=False)
    if (is_too_large := (text != "") & (numbers.abs() > MAX_ABSOLUTE_VALUE).fill_null(True)).any():
        raise UserError(f"{describe_cell(cells.name, cells.filter(is_too_large)[0])} is too large.")
    return numbers


def sum_json_amounts(cells: pl.Series) -> pl.Series:
    """Replace each JSON list of `{"amount": ...}` objects, BigQuery's format for credits, with its sum."""
    if not (is_json := cells.str.contains(r"^[\[{]")).any():
        return cells
    amount = pl.element().str.extract(r"([-\d.eE+]+)$").cast(DECIMAL_DTYPE)
    totals = cells.str.extract_all(r'"amount"\s*:\s*"?[-\d.eE+]+').list.eval(amount.sum()).list.first()
    return totals.cast(pl.String).zip_with(is_json, cells).alias(cells.name)
