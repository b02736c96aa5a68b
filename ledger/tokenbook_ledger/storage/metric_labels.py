"""Loads the values that `usage_metrics` and `/metrics` report by name. All other values are summed as `other`.

A dimension starts with the first values that workers offer. Once it is full, `label_admission` stores a new set of
values from a recent hour onwards.
"""

from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

from tokenbook_ledger.storage.database import Database

DIMENSIONS = ("service", "feature", "category", "provider", "model")
VALUES_PER_DIMENSION = 100  # the LIMIT of the `metric_labels` view
OVERFLOW_LABEL = "other"
PAIR_DIMENSION = "pair"
"""The pairs of provider and model that `/metrics` names. Each is stored as a JSON array."""
OFFERS_SINCE = datetime.fromtimestamp(0, UTC)
_LABEL_SETS_SQL = f"""
SELECT dimension, toDateTime(0, 'UTC') AS since, groupArray(value) AS labels FROM metric_labels GROUP BY dimension
UNION ALL
SELECT dimension, since, labels FROM metric_label_sets FINAL WHERE dimension = '{PAIR_DIMENSION}'
    OR (dimension, since) IN (SELECT dimension, max(since) FROM metric_label_sets GROUP BY dimension)
"""


class LabelSet(NamedTuple):
    since: datetime
    """The first hour to which the set applies, or `OFFERS_SINCE`."""
    labels: list[str]


def load_label_sets(db: Database) -> dict[str, list[LabelSet]]:
    """Return sets by ascending `since`: the offers and the latest set of `DIMENSIONS`, and all sets of pairs."""
    label_sets = defaultdict(list)
    for row in sorted(db.query_rows(_LABEL_SETS_SQL), key=lambda row: row["since"]):
        label_sets[row["dimension"]].append(LabelSet(row["since"], row["labels"]))
    return dict(label_sets)


def load_overflow_dimensions(db: Database) -> set[str]:
    """Return the dimensions in which `other` can be a sum of unnamed values. In the rest, it is a value of events.

    Call after reading `usage_metrics`, because a dimension can become full at any time.
    """
    offers = {dimension: sets[0].labels for dimension, sets in load_label_sets(db).items()}
    return {
        dimension
        for dimension in DIMENSIONS
        if OVERFLOW_LABEL not in (labels := offers.get(dimension, [])) or len(labels) >= VALUES_PER_DIMENSION
    }
