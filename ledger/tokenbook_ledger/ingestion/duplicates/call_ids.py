"""An index of the response ids and request ids of events, in the table `call_ids`. Spans are not indexed."""

from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from tokenbook_ledger.frames import has_text
from tokenbook_ledger.ingestion.duplicates.records import EVENT_OBSERVER, PROXY_REQUEST_ID
from tokenbook_ledger.ingestion.hash_index import HashIndex, IndexLayout, list_nearby_buckets
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import STORED_COLUMNS_SQL, STORED_SCHEMA
from tokenbook_schemas.limits import PROXY_REQUEST_ID_TAG

MAX_START_DIFFERENCE = timedelta(minutes=5)
"""Between a caller's event and its proxy's. The proxy may queue the request, retry it or fall back."""

_LAYOUT = IndexLayout(
    "call_ids", "minute", timedelta(minutes=1), MAX_START_DIFFERENCE, "observer_hashes", "observer_hashes"
)
_IS_INDEXED = (pl.col("from_span") == "") & (pl.col("job_role") == "")
_ID_COLUMNS = (pl.col("response_id"), pl.col("request_id"), PROXY_REQUEST_ID)
_OTHER_RECORDS_SQL = f"""
SELECT {STORED_COLUMNS_SQL} FROM usage_raw
WHERE toStartOfMinute(ts) IN {{minutes:Array(DateTime('UTC'))}}
    AND (response_id IN {{ids:Array(String)}} OR request_id IN {{ids:Array(String)}}
        OR tags['{PROXY_REQUEST_ID_TAG}'] IN {{ids:Array(String)}})
ORDER BY version DESC LIMIT 1 BY ts, event_id
"""
_WORD_BYTES = 8
_ID_WORD_COUNT = 3  # only the end of an id is hashed; a collision causes a needless search
_MULTIPLIER = 0x9E3779B97F4A7C15  # the hashes are stored, so this value must not change


class CallIdIndex(HashIndex):
    """An id conflicts if several observers have recorded it."""

    def __init__(self, db: Database) -> None:
        super().__init__(db, _LAYOUT)

    def find_shared_ids(self, events: pl.DataFrame) -> pl.DataFrame:
        """Insert the ids of `events`. Return `id_hash` and `ts` of each stored event that shares a conflicting one."""
        entries = build_entries(events)
        if events["event_revision"].max():
            corrected = events.filter(pl.col("event_revision") > 0)
            entries = pl.concat([entries, build_entries(_load_other_records(self._db, corrected))])
        if entries.height:
            hashes = self.insert_entries(entries)
            entries = entries.filter(pl.col("id_hash").is_in(hashes.implode())) if len(hashes) else entries.clear()
        return self.query_conflicts(entries) if entries.height else entries


def _load_other_records(db: Database, corrected: pl.DataFrame) -> pl.DataFrame:
    """A corrected event must be merged again, although the index entries of its call may have expired."""
    ids = pl.concat(corrected.select(_ID_COLUMNS).get_columns()).unique()
    minutes = list_nearby_buckets(corrected["ts"], _LAYOUT.bucket, _LAYOUT.window)
    params = {"ids": ids.filter(ids != "").to_list(), "minutes": minutes}
    return db.query_frame(_OTHER_RECORDS_SQL, params).rename({"id": "event_id"}).cast(STORED_SCHEMA)


def build_entries(events: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each id of `events`. `row_index` is the event's index."""
    columns = events.select(*_ID_COLUMNS, observer=EVENT_OBSERVER, is_indexed=_IS_INDEXED)
    row_indexes: list[Any] = [np.zeros(0, np.intp)]
    id_hashes: list[Any] = [np.zeros(0, np.uint64)]
    for ids in filter(has_text, columns.get_columns()[: len(_ID_COLUMNS)]):
        row_indexes.append(np.flatnonzero(((ids != "") & columns["is_indexed"]).to_numpy()))
        id_hashes.append(hash_strings(ids, _ID_WORD_COUNT)[row_indexes[-1]])
    rows = np.concatenate(row_indexes)
    variants = (hash_strings(columns["observer"]) >> 32).astype(np.uint32)[rows]
    return pl.DataFrame(
        {"row_index": rows, "ts": events["ts"][rows], "variant": variants, "id_hash": np.concatenate(id_hashes)}
    )


def hash_strings(strings: pl.Series, max_word_count: int | None = None) -> np.ndarray:
    """Hash the last `max_word_count` 8-byte words of each string. polars' own hash may differ between releases."""
    hashes: np.ndarray = np.zeros(len(strings), np.uint64)
    if strings.is_empty():
        return hashes
    array = strings.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[array.offset :][: len(strings) + 1]
    lengths = np.diff(offsets)
    word_count = -(-int(lengths.max()) // _WORD_BYTES)
    word_count = min(word_count, max_word_count or word_count)
    padding = word_count * _WORD_BYTES
    data = bytes(padding + _WORD_BYTES) + data_buffer.to_pybytes()
    words_by_end: np.ndarray = np.ndarray(len(data) - _WORD_BYTES + 1, "<u8", data, strides=(1,))
    for index in range(word_count):
        words = words_by_end[offsets[1:] + (padding - index * _WORD_BYTES)]
        if (byte_count := (index + 1) * _WORD_BYTES) > lengths.min():  # drop the bytes of the previous string
            words >>= (np.maximum(byte_count - lengths, 0) * 8).astype(np.uint64)
        words *= np.uint64(pow(_MULTIPLIER, index + 1, 2**64))
        hashes += (words ^ (words >> 32)) * np.uint64(_MULTIPLIER)
    return hashes
