"""Queries what each scope has spent, from views that read sealed days, hours and minutes, and then raw events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from tokenbook_ledger.budgets.definitions import SCOPE_SCHEMA, ScopeFilter, build_filter_sql
from tokenbook_ledger.frames import MONEY
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import QUERY_LIMITS, SINGLE_THREAD

INCOMPLETE_COUNTS = ("unpriced_calls", "missing_usage_calls", "partial_usage_calls")
SUM_SCHEMA = frozendict(
    dict.fromkeys((*INCOMPLETE_COUNTS, "unestimated_calls"), pl.Int64()),
    billed_cost_usd=MONEY,
    estimated_cost_usd=MONEY,
)
MAX_ROWS_PER_QUERY = 1_000_000
_SHARDS_PER_SPLIT = 4


@dataclass(frozen=True)
class SumQuery:
    keys: Sequence[str]
    starts: Sequence[datetime]
    """Midnights in ascending order. Each begins an interval that ends at the next one, or at `end`."""
    end: datetime
    scope_filter: ScopeFilter = field(default_factory=dict)

    def iter_frames(self, db: Database, shard_index: int = 0, shard_count: int = 1) -> Iterator[pl.DataFrame]:
        """Yield the sums by scope and `start_index`. All rows of one scope are in the same frame."""
        frame = self._query_shard(db, shard_index, shard_count)
        if frame.height <= MAX_ROWS_PER_QUERY:
            yield frame
            return
        del frame
        for index in range(shard_index, shard_count * _SHARDS_PER_SPLIT, shard_count):
            yield from self.iter_frames(db, index, shard_count * _SHARDS_PER_SPLIT)

    def convert_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Add the scope keys that the query omits, and cast the columns."""
        omitted_keys = (pl.lit("").alias(key) for key in SCOPE_SCHEMA if key not in self.keys)
        return rows.with_columns(omitted_keys).cast(
            pl.Schema({**SCOPE_SCHEMA, **SUM_SCHEMA, "start_index": pl.UInt8()})
        )

    def _query_shard(self, db: Database, shard_index: int, shard_count: int) -> pl.DataFrame:
        filter_sql, params = build_filter_sql(self.scope_filter)
        conditions = [filter_sql, *(f"notEmpty({key})" for key in self.keys)]
        if shard_count > 1:
            conditions.append(f"cityHash64({', '.join(self.keys)}) % {shard_count} = {shard_index}")
        starts = [int(start.timestamp()) for start in self.starts]
        columns = [
            *self.keys,
            f"indexOf({starts}, roundDown(toUInt32(day), {starts})) - 1 AS start_index",
            *(f"sum(source.{name}) AS {name}" for name in SUM_SCHEMA),
        ]
        view = "user_spend" if "user_id" in self.keys else "scope_spend"
        frame = db.query_frame(
            f"SELECT {', '.join(columns)} FROM {view} AS source WHERE {' AND '.join(conditions)}"
            " AND day >= {start:DateTime('UTC')} AND day < {end:DateTime('UTC')}"
            f" GROUP BY ALL LIMIT {MAX_ROWS_PER_QUERY + 1}",
            {**params, "start": self.starts[0], "end": self.end},
            QUERY_LIMITS if "user_id" in self.keys else QUERY_LIMITS | SINGLE_THREAD,
        )
        return self.convert_rows(frame)
