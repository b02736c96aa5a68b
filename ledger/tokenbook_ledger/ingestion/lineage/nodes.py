"""Stores span nodes, and traverses them with one query for each level, so that no whole trace is loaded."""

from collections.abc import Collection
from itertools import batched

import msgspec
import polars as pl

from tokenbook_ledger.ingestion.lineage.resolver import MAX_ANCESTORS, SpanKey, get_key, get_parent_key
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.notices import SpanNode

KEY_SCHEMA = pl.Schema({"trace_id": pl.String(), "span_id": pl.String()})
_JSON_COLUMNS = ("segments", "labels", "resource_labels")
_SCHEMA = pl.Schema(
    {**KEY_SCHEMA, "parent_id": pl.String(), "start_us": pl.Int64(), **dict.fromkeys(_JSON_COLUMNS, pl.String())}
)
_KEYS_PER_QUERY = 20_000
_IDS_PER_STRING = 2000

# The driver formats a long list slowly, so each string of a parameter has many ids.
_TRACE_IDS_SQL = "(SELECT arrayJoin(splitByChar(',', arrayJoin({trace_id:Array(String)}))))"
_SPAN_IDS_SQL = "(SELECT arrayJoin(splitByChar(',', arrayJoin({span_id:Array(String)}))))"
_TRACES_WITH_CALLS_SQL = (
    f"SELECT DISTINCT trace_id FROM span_nodes WHERE is_call = true AND trace_id IN {_TRACE_IDS_SQL}"
)
_CHILDREN_SQL = f"""
SELECT DISTINCT trace_id, span_id, parent_id, is_call FROM span_nodes
WHERE trace_id IN {_TRACE_IDS_SQL} AND parent_id IN {_SPAN_IDS_SQL}
"""
_NODES_SQL = f"""
SELECT {", ".join(_SCHEMA)} FROM span_nodes WHERE trace_id IN {_TRACE_IDS_SQL} AND span_id IN {_SPAN_IDS_SQL}
ORDER BY start_us DESC LIMIT 1 BY trace_id, span_id
"""


def insert_nodes(db: Database, nodes: Collection[SpanNode]) -> pl.DataFrame:
    """Return the inserted rows."""
    trace_ids, span_ids, parent_ids, start_times, *json_columns = zip(*nodes, strict=True)
    texts = ([msgspec.json.encode(value).decode() if value else "" for value in column] for column in json_columns)
    rows = pl.DataFrame([trace_ids, span_ids, parent_ids, start_times, *texts], _SCHEMA, orient="col")
    db.insert("span_nodes", rows)
    return rows


def find_descendant_calls(db: Database, nodes: pl.DataFrame) -> pl.DataFrame:
    """Return the keys of the calls among `nodes`, and of the stored calls at most `MAX_ANCESTORS` levels below them."""
    calls = [nodes.filter(pl.col("start_us") > 0).select(*KEY_SCHEMA)]
    traces = _query_by_keys(db, _TRACES_WITH_CALLS_SQL, nodes.select("trace_id").unique())
    visited = parents = nodes.select(*KEY_SCHEMA).join(traces.cast(pl.String), on="trace_id", how="semi")
    for _ in range(MAX_ANCESTORS):
        if parents.is_empty() or (children := _query_by_keys(db, _CHILDREN_SQL, parents)).is_empty():
            break
        children = children.join(parents, left_on=["trace_id", "parent_id"], right_on=list(KEY_SCHEMA), how="semi")
        calls.append(children.filter("is_call").select(*KEY_SCHEMA))
        parents = children.select(*KEY_SCHEMA).join(visited, on=list(KEY_SCHEMA), how="anti")
        visited = pl.concat([visited, parents])
    return pl.concat(calls)


def load_lineages(db: Database, keys: Collection[SpanKey], nodes: dict[SpanKey, SpanNode]) -> bool:
    """Add the stored spans of `keys` and their ancestors to `nodes`. Return whether any was added."""
    initial_count = len(nodes)
    absent_keys: set[SpanKey] = set()
    heights = dict.fromkeys(keys, 0)
    pending = set(keys)
    while missing := _find_missing_ancestors(pending, heights, nodes) - absent_keys:
        rows = _query_by_keys(db, _NODES_SQL, pl.DataFrame(list(missing), KEY_SCHEMA, orient="row"))
        nodes |= {get_key(node): node for node in map(_parse_node, rows.iter_rows()) if get_key(node) in missing}
        pending = missing & nodes.keys()
        absent_keys |= missing - pending
    return len(nodes) > initial_count


def _find_missing_ancestors(
    keys: set[SpanKey], heights: dict[SpanKey, int], nodes: dict[SpanKey, SpanNode]
) -> set[SpanKey]:
    """Ascend from `keys` to the spans that `nodes` lacks. `heights` has each span's distance from a call."""
    missing = set()
    for key in keys:
        while node := nodes.get(key):
            height, key = heights[key] + 1, get_parent_key(node)
            if not node.parent_id or height >= heights.get(key, MAX_ANCESTORS + 1):
                break
            heights[key] = height
        else:
            missing.add(key)
    return missing


def _query_by_keys(db: Database, sql: str, keys: pl.DataFrame) -> pl.DataFrame:
    """Each column of `keys` is a parameter of its own, so the result can include other combinations of their ids."""
    frames = []
    for chunk in keys.iter_slices(_KEYS_PER_QUERY):
        ids = {column.name: batched(column.unique(), _IDS_PER_STRING, strict=False) for column in chunk}
        frames.append(db.query_frame(sql, {name: list(map(",".join, groups)) for name, groups in ids.items()}))
    return pl.concat(frames)


def _parse_node(row: tuple[str, str, str, int, str, str, str]) -> SpanNode:
    segments, labels, resource_labels = row[4:]
    decode = msgspec.json.decode
    return SpanNode(*row[:4], decode(segments or "[]"), decode(labels or "{}"), decode(resource_labels or "{}"))
