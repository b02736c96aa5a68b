"""Registers the first pairs of provider and model that `/metrics` reports by name.

Each label is capped at 100 values, but their pairs could still number 10,000. The earliest offers win, so that all
consoles agree. `label_admission` later replaces them by recent spend.
"""

from collections.abc import Collection, Mapping

import polars as pl

from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.metric_labels import OVERFLOW_LABEL

MAX_MODEL_PAIRS = 150
PAIR_COLUMNS = ("provider", "model")
PAIR_LABEL_SQL = "toJSONString([toString(provider), toString(model)])"
_REGISTERED_PAIRS_SQL = (
    "SELECT provider, model FROM metric_pair_offers GROUP BY provider, model"
    f" ORDER BY min((offered_at, position)), provider, model LIMIT {MAX_MODEL_PAIRS}"
)


def load_registered_pairs(db: Database) -> pl.DataFrame:
    return db.query_frame(_REGISTERED_PAIRS_SQL).cast(pl.String)


def load_offered_pair_labels(db: Database) -> list[str]:
    return [row["label"] for row in db.query_rows(f"SELECT {PAIR_LABEL_SQL} AS label FROM ({_REGISTERED_PAIRS_SQL})")]


class ModelPairRegistry:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._pairs: set[tuple[str, ...]] = set()

    def register_pairs(self, events: pl.DataFrame, label_values: Mapping[str, Collection[str]]) -> None:
        """Call before `events` are inserted. It runs no query if their pairs are registered or the cap is reached.

        `label_values` has the values of each label that `usage_metrics` reports by name.
        """
        if len(self._pairs) >= MAX_MODEL_PAIRS:
            return
        pair_counts = events.group_by(PAIR_COLUMNS).len()
        if self._pairs.issuperset(row[:-1] for row in pair_counts.iter_rows()):
            return
        capped_labels = (
            pl.when(pl.col(name).is_in(list(label_values[name]))).then(name).otherwise(pl.lit(OVERFLOW_LABEL))
            for name in PAIR_COLUMNS
        )
        pairs = pair_counts.sort("len", descending=True).select(capped_labels).unique(maintain_order=True).rows()
        if self._pairs.issuperset(pairs):
            return
        self._pairs = set(load_registered_pairs(self._db).rows())
        if new_pairs := [pair for pair in pairs if pair not in self._pairs][: MAX_MODEL_PAIRS - len(self._pairs)]:
            offers = pl.DataFrame(new_pairs, PAIR_COLUMNS, orient="row").with_row_index("position")
            self._db.insert_rows("metric_pair_offers", offers.to_dicts())
            self._pairs = set(load_registered_pairs(self._db).rows())
