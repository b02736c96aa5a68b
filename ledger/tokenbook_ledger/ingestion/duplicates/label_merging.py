"""Combines the labels of the records of one call.

A late ancestor can change a span's labels, so the result lists those that came from spans, and the next merge
replaces them.
"""

from collections.abc import Iterable
from typing import Any

from tokenbook_ledger.ingestion.spans import TAG_PREFIX, Labels, build_label_fields, split_labels
from tokenbook_schemas.limits import MAX_TAGS, PROXY_REQUEST_ID_TAG

_OBSERVER_TAG_PREFIXES = (f"{TAG_PREFIX}otel.", TAG_PREFIX + PROXY_REQUEST_ID_TAG)
_POSITION_NAMES = tuple(TAG_PREFIX + name for name in ("agent", "tool", "call_path"))

type _Row = dict[str, Any]


def merge_labels(root: _Row, callers: list[_Row], spans: list[_Row]) -> _Row:
    """The outermost caller has priority, and spans only fill gaps. The account is that of the proxy's key."""
    own, previously_filled = split_labels(root)
    sources = [*(split_labels(row)[0] for row in callers), own]
    labels = {name: value for name, value in own.items() if name not in _POSITION_NAMES}
    labels |= _select_position(sources)
    for source in reversed(sources[:-1]):
        labels |= _select_labels(labels, source)
    if "account" in own:
        labels["account"] = own["account"]
    if not (spans or previously_filled):
        return build_label_fields(labels)
    event_names = set(labels)
    # A span that started long before or after the call may not be loaded, so its earlier labels are the last source.
    span_sources = [*(split_labels(row)[0] for row in spans), previously_filled]
    labels |= _select_position([labels, *span_sources])
    for source in span_sources:
        labels = labels | _select_labels(labels, source) | labels
    return build_label_fields(labels, labels.keys() - event_names)


def _select_labels(labels: Labels, source: Labels) -> Labels:
    """Return the labels of `source` that `labels` can take without exceeding `MAX_TAGS`."""
    remaining_count = MAX_TAGS - sum(name.startswith(TAG_PREFIX) for name in labels)
    selected = {}
    for name, value in source.items():
        if name not in _POSITION_NAMES and not name.startswith(_OBSERVER_TAG_PREFIXES):
            is_new_tag = name.startswith(TAG_PREFIX) and name not in labels
            if not is_new_tag or remaining_count > 0:
                selected[name] = value
                remaining_count -= is_new_tag
    return selected


def _select_position(sources: Iterable[Labels]) -> Labels:
    """Return the agent, tool and call path of one source. A later source is used only if it extends the earlier one."""
    position: Labels = {}
    for source in sources:
        if position.items() <= source.items():
            position = {name: source[name] for name in _POSITION_NAMES if name in source}
    return position
