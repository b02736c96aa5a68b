"""The tags that describe the event of a span or log record, and the origin of an event's labels."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, unquote

from tokenbook_schemas.limits import ATTRIBUTION_FIELDS

SCOPE_TAG = "otel.scope"
PARENT_TAG = "otel.parent_span_id"
ANCESTOR_COUNT_TAG = "otel.labelled_ancestors"  # the number of ancestor spans that had labels for this call
FILLED_TAG = "otel.filled_labels"  # lists the labels that deduplication copied from another record's span
RESERVED_TAGS = frozenset((SCOPE_TAG, PARENT_TAG, ANCESTOR_COUNT_TAG, FILLED_TAG))

LABEL_COLUMNS = (*ATTRIBUTION_FIELDS, "account")
TAG_PREFIX = "tags."

type Labels = dict[str, str]
"""Keyed by a name in `LABEL_COLUMNS`, or by `TAG_PREFIX` and a tag's key."""


def split_labels(row: dict[str, Any]) -> tuple[Labels, Labels]:
    """Return the row's own labels, and those that `FILLED_TAG` lists."""
    labels = {name: row[name] for name in LABEL_COLUMNS if row[name]}
    labels |= {TAG_PREFIX + key: value for key, value in row["tags"].items()}
    filled_names = map(unquote, labels.pop(TAG_PREFIX + FILLED_TAG, "").split(","))
    filled = {name: labels.pop(name) for name in filled_names if name in labels}
    return labels, filled


def build_label_fields(labels: Labels, filled_names: Iterable[str] = ()) -> dict[str, Any]:
    """Return a value for each of `LABEL_COLUMNS`, and `tags`."""
    tags = {name.removeprefix(TAG_PREFIX): value for name, value in labels.items() if name.startswith(TAG_PREFIX)}
    if listed_names := ",".join(sorted(map(quote, filled_names))):
        tags[FILLED_TAG] = listed_names
    return {name: labels.get(name, "") for name in LABEL_COLUMNS} | {"tags": tags}
