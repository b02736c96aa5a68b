"""Converts between a frame of events and the integer arrays that `meter` operates on."""

import numpy as np
import polars as pl
import pyarrow as pa

from tokenbook_ledger.frames import wrap_array
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.meter import Column, Counts, create_zeros
from tokenbook_ledger.pricing.tariff import MICRO, USD_DECIMAL_PLACES, Tariff, TariffKey
from tokenbook_ledger.pricing.units import COUNTERS, UNKNOWN_UNIT, UnitRegistry
from tokenbook_schemas.limits import UNKNOWN_UNIT_PREFIX


def get_counter_array(frame: pl.DataFrame, name: str) -> Column:
    """Return the column `name` with nulls replaced by 0."""
    values = frame[name]
    if values.null_count() == len(values):
        return create_zeros(len(values))
    return values.to_arrow().fill_null(0).to_numpy() if values.has_nulls() else values.to_numpy()


def get_timestamps_us(frame: pl.DataFrame) -> Column:
    return frame["ts"].to_numpy().view(np.int64)


def extract_token_counts(frame: pl.DataFrame) -> Counts:
    """Read the `billed_*_tokens` columns. A column that is 0 in every row is omitted."""
    return {unit: values * MICRO for name, unit in COUNTERS.items() if (values := get_counter_array(frame, name)).any()}


def extract_unit_counts(frame: pl.DataFrame, units: UnitRegistry) -> Counts:
    """Read the `billed_units` column. A unit that is not in `units` counts as `UNKNOWN_UNIT`."""
    entries = frame["billed_units"].map.entries().rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    pairs = entries.flatten()
    if not len(pairs):
        return {}
    row_indices: Column = np.repeat(np.arange(len(frame)), np.diff(entries.offsets.to_numpy()))
    names = list(units.by_name)
    nullable_codes = pl.Series(pairs.field(0)).cast(pl.Enum(names), strict=False).to_physical()
    codes = nullable_codes.fill_null(names.index(UNKNOWN_UNIT)).to_numpy()
    # Scale the integer part separately, so that large counts stay exact.
    fractions, integers = np.modf(pairs.field(1).to_numpy(zero_copy_only=False))
    millionths = integers.astype(np.int64) * MICRO + np.rint(fractions * MICRO).astype(np.int64)
    counts: Counts = {}
    for code in np.flatnonzero(np.bincount(codes)):
        pair_indices = np.flatnonzero((codes == code) & (millionths > 0))
        counts[names[code]] = create_zeros(len(frame))
        counts[names[code]][row_indices[pair_indices]] = millionths[pair_indices]
    return counts


def find_unknown_fields(frame: pl.DataFrame, units: UnitRegistry) -> Column:
    """Return a mask of the rows with a usage field that neither a dialect nor the card knows."""
    name = pl.element().struct.field("key")
    is_unknown = name.str.starts_with(UNKNOWN_UNIT_PREFIX) & ~name.is_in(list(units.by_name))
    is_billed = pl.element().struct.field("value") > 0
    return frame["billed_units"].map.entries().list.eval(is_unknown & is_billed).list.any().to_numpy()


def resolve_tariffs(frame: pl.DataFrame, input_tokens: Column, card: Card) -> tuple[list[Tariff], Column]:
    """Return the distinct tariffs, each resolved once, and each row's index into that list."""
    rounded_columns = card.breakpoints.round_columns(get_timestamps_us(frame), input_tokens)
    floors = (pl.Series(f"floor_{index}", column) for index, column in enumerate(rounded_columns))
    keys = pl.DataFrame([*(frame[name] for name in TariffKey._fields), *floors])
    # For each row, the index of the first row with the same key.
    first_rows = keys.with_row_index().select(pl.col("index").first().over(keys.columns)).to_series().to_numpy()
    distinct_rows = np.flatnonzero(first_rows == np.arange(len(frame)))

    index_by_tariff: dict[Tariff, int] = {}
    tariff_indices = create_zeros(len(frame))
    tariff_indices[distinct_rows] = [
        index_by_tariff.setdefault(card.resolve_tariff(TariffKey._make(key[:-3]), *key[-3:]), len(index_by_tariff))
        for key in keys[distinct_rows].rows()
    ]
    return list(index_by_tariff), tariff_indices[first_rows]


def build_money_column(name: str, cost_words: Column, is_valid: Column) -> pl.Series:
    """Wrap an array in the format of `Charge.cost`. The result is null where `is_valid` is false."""
    return wrap_array(name, pa.decimal128(38, USD_DECIMAL_PLACES), cost_words, is_valid)
