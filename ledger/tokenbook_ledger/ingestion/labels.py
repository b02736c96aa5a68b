"""Offers the first label values of `usage_metrics`. The `metric_labels` view selects the earliest offers."""

import polars as pl

from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.metric_labels import DIMENSIONS, VALUES_PER_DIMENSION
from tokenbook_ledger.storage.metric_pairs import ModelPairRegistry


class MetricLabels:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._registered_values: dict[str, set[str]] = {dimension: set() for dimension in DIMENSIONS}
        self._model_pairs = ModelPairRegistry(db)

    def register_values(self, events: pl.DataFrame) -> None:
        """Call before `events` are inserted. Runs no query if their values are registered or the limits are reached."""
        if self._build_candidate_rows(events):
            self._load_registered_values()
            if rows := self._build_candidate_rows(events):
                self._db.insert_rows("metric_label_offers", rows)
                self._load_registered_values()
        self._model_pairs.register_pairs(events, self._registered_values)

    def _build_candidate_rows(self, events: pl.DataFrame) -> list[dict[str, object]]:
        rows: list[dict[str, object]] = []
        for dimension, registered in self._registered_values.items():
            remaining_count = VALUES_PER_DIMENSION - len(registered)
            if remaining_count > 0 and not registered.issuperset(events[dimension].unique()):
                most_frequent = events[dimension].value_counts(sort=True)[dimension].head(VALUES_PER_DIMENSION)
                values = [value for value in most_frequent if value not in registered][:remaining_count]
                for position, value in enumerate(values):
                    rows.append({"dimension": dimension, "value": value, "position": position})
        return rows

    def _load_registered_values(self) -> None:
        for row in self._db.query_rows("SELECT dimension, value FROM metric_labels"):
            self._registered_values[row["dimension"]].add(row["value"])
