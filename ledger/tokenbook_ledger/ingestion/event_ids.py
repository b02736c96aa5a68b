"""Expressions on `event_id` that the searches for copies share."""

import polars as pl

from tokenbook_ledger.storage.parameters import build_integer_set_sql

HAS_SENDER_ID = (pl.col("from_span") == "") & (pl.col("job_role") != "result")
"""The id of a span or a result is derived, so that the records of several observers count once."""
ID_BITS = pl.concat_str(pl.col("event_id").str.head(7), pl.col("event_id").str.tail(8)).str.to_integer(base=16)
"""The first 28 and the last 32 bits of an id. The driver sends packed integers much faster than UUIDs."""
HAS_ID_BITS_SQL = (
    "toInt64(bitShiftLeft(bitShiftRight(toUInt128(event_id), 100), 32) + toUInt32(toUInt128(event_id)))"
    f" IN {build_integer_set_sql('ids', 'Int64')}"
)
"""The parameter `ids` has the packed `ID_BITS` of the ids to find."""
