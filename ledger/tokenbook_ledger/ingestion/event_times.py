"""An index of the timestamps of each event id, in the table `event_times`."""

from datetime import timedelta

import numpy as np
import polars as pl

from tokenbook_ledger.ingestion.hash_index import HashIndex, IndexLayout
from tokenbook_ledger.storage.database import Database

RESEND_WINDOW = timedelta(hours=1)
"""The maximum difference between the `ts` of consecutive copies. The index is searched only in adjacent hours."""
MAX_COPY_COUNT = 1000
"""An id with more timestamps is a sender's constant, not a retry. It is not searched, so all of its events count."""

_UUID_WORD_COUNT = 9  # 36 characters, read as 32-bit integers
# The hashes are stored, so these values must not change.
_HASH_MULTIPLIERS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 2**64) for n in range(_UUID_WORD_COUNT)], np.uint64)
# 32 bits of microseconds repeat after 71 minutes, so they distinguish all timestamps within `RESEND_WINDOW`.
_TS_BITS = pl.col("ts").to_physical().cast(pl.UInt32, wrap_numerical=True)
_TS_BITS_SQL = "arrayMap(timestamp -> toUInt32(toUnixTimestamp64Micro(timestamp)), timestamps)"
_LAYOUT = IndexLayout("event_times", "hour", RESEND_WINDOW, RESEND_WINDOW, _TS_BITS_SQL, None, MAX_COPY_COUNT)


def hash_event_ids(event_ids: pl.Series) -> pl.Series:
    """polars' own hash may differ between releases. A collision only causes a needless search."""
    words = np.frombuffer(event_ids.str.join().cast(pl.Binary).item(), "<u4").reshape(-1, _UUID_WORD_COUNT)
    return pl.Series("id_hash", words @ _HASH_MULTIPLIERS)


class EventTimeIndex(HashIndex):
    """An id conflicts if it has 2 to `MAX_COPY_COUNT` timestamps."""

    def __init__(self, db: Database) -> None:
        super().__init__(db, _LAYOUT)

    def add_entries(self, entries: pl.DataFrame) -> pl.Series:
        """Insert the columns `id_hash` and `ts` of `entries`, and return at least the conflicting hashes."""
        return self.insert_entries(entries.select("id_hash", "ts", variant=_TS_BITS))
