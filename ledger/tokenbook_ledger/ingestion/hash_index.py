"""An index of id hashes by time, which all workers share through a table.

Searching the table reads every entry of the nearby time buckets. Each worker therefore caches those buckets, loads
only the rows that it has not seen, and searches the table only for the ids that have several variants in the cache.
"""

import secrets
import time
from collections import Counter
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from tokenbook_ledger.frames import TIME
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.parameters import build_integer_set_sql, pack_integers

_MAX_CACHED_ENTRIES = 16_000_000  # of 12 bytes each
_MAX_STALE_ENTRIES = 500_000  # of buckets that a batch does not need, unless it needs even more
_CACHE_TTL_SECONDS = 3600
_RUN_SIZE_RATIO = 2
_MAX_MATCHES_PER_VARIANT = 4  # leaves room for equal entries in several batches


class IndexLayout(NamedTuple):
    """The table has the columns `writer`, `sequence`, `id_hashes` and `timestamps`."""

    table: str
    bucket_column: str
    bucket: timedelta
    window: timedelta
    """The maximum difference between the timestamps of two conflicting entries. A multiple of `bucket`."""
    variants_sql: str
    """The expression of a row's variants, as an array of UInt32."""
    variants_column: str | None = None
    """None if `variants_sql` derives the variants from the timestamps."""
    max_variant_count: int | None = None
    """A hash with more variants is not reported."""


class HashIndex:
    """Not thread-safe. Two entries conflict if they have the same `id_hash` and different values of `variant`."""

    def __init__(self, db: Database, layout: IndexLayout) -> None:
        self._db = db
        self._layout = layout
        self._bucket_filter = f"{layout.bucket_column} IN {{buckets:Array(DateTime('UTC'))}}"
        self._write_marker = 0
        self._current_buckets: set[datetime] = set()
        """The buckets whose entries were all cached at `_write_marker`."""
        self._clear_cache()

    def insert_entries(self, entries: pl.DataFrame) -> pl.Series:
        """Return at least the conflicting hashes. `entries` has the columns `id_hash`, `ts` and `variant`."""
        rows = self._group_by_bucket(entries)
        buckets = self._list_nearby_buckets(rows[self._layout.bucket_column])
        if self._write_marker != (write_marker := self._db.get_write_marker([self._layout.table])):
            self._write_marker = write_marker
            self._current_buckets.clear()
        fits_in_cache = self._reserve_cache(buckets)
        self._sequence += 1
        self._db.insert(self._layout.table, rows.with_columns(writer=self._writer, sequence=self._sequence))
        if not fits_in_cache:
            self._clear_cache()
            return entries["id_hash"]
        # No other process can write to an embedded ledger, so the cache is complete if this was the only write.
        write_marker = self._db.get_write_marker([self._layout.table])
        is_only_write = self._db.embedded and write_marker == self._write_marker + 1
        if not is_only_write or any(bucket not in self._current_buckets for bucket in buckets):
            self._load_other_entries(buckets)
            self._current_buckets = set(buckets)
        self._write_marker = write_marker
        own_run = _build_run(entries)
        hashes = own_run["id_hash"].to_numpy()
        matches = [found for run in self._runs if (found := self._find_entries(run, hashes)) is not None]
        self._add_run(own_run, rows.select(self._layout.bucket_column, pl.col("id_hashes").list.len()))
        if matches:
            own_run = own_run.merge_sorted(pl.concat(matches).sort("id_hash"), "id_hash")
        return self._find_conflicts(own_run)

    def query_conflicts(self, entries: pl.DataFrame) -> pl.DataFrame:
        """Return `id_hash` and `ts` of the stored entries near `entries`, for each of their hashes that conflicts."""
        layout = self._layout
        limit = layout.max_variant_count
        sql = f"""
        SELECT id_hash, arrayJoin(entry_timestamps) AS ts
        FROM (
            SELECT id_hash, groupUniqArray{f"({limit + 1})" if limit else ""}(ts) AS entry_timestamps
            FROM {layout.table} ARRAY JOIN id_hashes AS id_hash, timestamps AS ts, {layout.variants_sql} AS variant
            WHERE {self._bucket_filter} AND id_hash IN {build_integer_set_sql("hashes", "UInt64")}
            GROUP BY id_hash
            HAVING {f"length(entry_timestamps) BETWEEN 2 AND {limit}" if limit else "min(variant) != max(variant)"}
        )"""
        params = {"buckets": self._list_nearby_buckets(entries["ts"]), "hashes": pack_integers(entries["id_hash"])}
        return self._db.query_frame(sql, params).cast({"ts": TIME})

    def _group_by_bucket(self, entries: pl.DataFrame) -> pl.DataFrame:
        layout = self._layout
        columns = {"id_hashes": "id_hash", "timestamps": "ts"}
        if layout.variants_column:
            columns[layout.variants_column] = "variant"
        return entries.group_by(pl.col("ts").dt.truncate(layout.bucket).alias(layout.bucket_column)).agg(**columns)

    def _list_nearby_buckets(self, timestamps: pl.Series) -> list[datetime]:
        return list_nearby_buckets(timestamps, self._layout.bucket, self._layout.window)

    def _clear_cache(self) -> None:
        self._writer, self._sequence = secrets.randbits(63), 0  # a writer does not load its own rows
        self._runs: list[pl.DataFrame] = []
        """Frames of decreasing size, each sorted by `id_hash`."""
        self._entry_counts = Counter[datetime]()
        self._loaded_sequences: dict[datetime, dict[int, int]] = {}
        """For each cached bucket, the last loaded `sequence` by `log_id`, which identifies the bucket and a writer."""
        self._current_buckets.clear()
        self._cache_expires_at = time.monotonic() + _CACHE_TTL_SECONDS

    def _reserve_cache(self, buckets: list[datetime]) -> bool:
        """Return whether the entries of `buckets` fit in the cache."""
        needed_count = sum(self._entry_counts[bucket] for bucket in buckets)
        stale_count = self._entry_counts.total() - needed_count
        if time.monotonic() >= self._cache_expires_at or stale_count > max(needed_count, _MAX_STALE_ENTRIES):
            self._clear_cache()
        entry_count = self._entry_counts.total()
        if new_buckets := [bucket for bucket in buckets if bucket not in self._loaded_sequences]:
            sql = f"SELECT sum(length(id_hashes)) FROM {self._layout.table} WHERE {self._bucket_filter}"
            entry_count += (new_count := self._db.query_value(sql, {"buckets": new_buckets}))
            if not new_count:
                self._loaded_sequences |= {bucket: {} for bucket in new_buckets}
                self._current_buckets.update(new_buckets)
        return entry_count <= _MAX_CACHED_ENTRIES

    def _load_other_entries(self, buckets: list[datetime]) -> None:
        layout = self._layout
        sequences: dict[int, int] = {}
        for bucket in buckets:
            sequences |= self._loaded_sequences.setdefault(bucket, {})
        sql = f"""
        SELECT toDateTime64({layout.bucket_column}, 6, 'UTC') AS start, sequence, id_hashes,
            cityHash64({layout.bucket_column}, writer) AS log_id, {layout.variants_sql} AS variants
        FROM {layout.table} PREWHERE {self._bucket_filter} AND writer != {{writer:UInt64}}
            AND sequence > transform(log_id, {{log_ids:Array(UInt64)}}, {{sequences:Array(UInt64)}}, toUInt64(0))"""
        params = {"log_ids": list(sequences), "sequences": list(sequences.values())}
        rows = self._db.query_frame(sql, params | {"buckets": buckets, "writer": self._writer})
        if rows.is_empty():
            return
        entries = rows.select(id_hash="id_hashes", variant="variants").explode("id_hash", "variant")
        self._add_run(_build_run(entries), rows.select("start", pl.col("id_hashes").list.len()))
        for bucket, log_id, sequence in rows.select("start", "log_id", "sequence").sort("sequence").iter_rows():
            self._loaded_sequences[bucket][log_id] = sequence

    def _add_run(self, run: pl.DataFrame, bucket_sizes: pl.DataFrame) -> None:
        """Merge runs of similar size, so that their number is logarithmic in the number of entries."""
        for bucket, entry_count in bucket_sizes.iter_rows():
            self._entry_counts[bucket] += entry_count
        while self._runs and len(self._runs[-1]) < _RUN_SIZE_RATIO * len(run):
            run = self._runs.pop().merge_sorted(run, "id_hash")
        self._runs.append(run.rechunk())

    def _find_conflicts(self, run: pl.DataFrame) -> pl.Series:
        hashes, variants = run["id_hash"].to_numpy(), run["variant"].to_numpy()
        conflicts = pl.Series(hashes[1:][(hashes[1:] == hashes[:-1]) & (variants[1:] != variants[:-1])])
        limit = self._layout.max_variant_count
        if limit is None or len(conflicts) < limit:
            return conflicts
        counts = run.filter(pl.col("id_hash").is_in(conflicts.implode())).unique().group_by("id_hash").len()
        return counts.filter(pl.col("len") <= limit)["id_hash"]

    def _find_entries(self, run: pl.DataFrame, hashes: np.ndarray) -> pl.DataFrame | None:
        """Return the rows of `run` for each of `hashes`, or None if it has none. Both are sorted by hash."""
        run_hashes = run["id_hash"].to_numpy()
        found = hashes[run_hashes.take(run_hashes.searchsorted(hashes), mode="clip") == hashes]
        if not found.size:
            return None
        found = found[np.append(True, found[1:] != found[:-1])]
        starts, ends = run_hashes.searchsorted(found), run_hashes.searchsorted(found, "right")
        if limit := self._layout.max_variant_count:
            ends = np.minimum(ends, starts + _MAX_MATCHES_PER_VARIANT * limit)
        counts = ends - starts
        matches: pl.DataFrame = run[np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())]
        return matches


def list_nearby_buckets(timestamps: pl.Series, bucket: timedelta, window: timedelta) -> list[datetime]:
    """Return the start of each bucket that is within `window`, a multiple of `bucket`, of one of `timestamps`."""
    shifts = [index * bucket for index in range(-(window // bucket), window // bucket + 1)]
    return sorted({start + shift for start in timestamps.dt.truncate(bucket).unique() for shift in shifts})


def _build_run(entries: pl.DataFrame) -> pl.DataFrame:
    """Omit consecutive equal entries, so that a constant id adds few."""
    hashes, variants = entries["id_hash"].to_numpy(), entries["variant"].to_numpy()
    order = hashes.argsort()
    hashes, variants = hashes[order], variants[order]
    is_new = np.append(True, (hashes[1:] != hashes[:-1]) | (variants[1:] != variants[:-1]))
    return pl.DataFrame({"id_hash": hashes[is_new], "variant": variants[is_new]})
