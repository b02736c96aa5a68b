"""Arranges the groups of a run's calls as a tree, and sums them by label."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from operator import attrgetter

from tokenbook_ledger.reporting.results import UsageReport, UsageRow
from tokenbook_ledger.runs.tree_results import CostNode, LabelSubtotal, NodeKind
from tokenbook_ledger.storage.measures import MEASURES
from tokenbook_schemas.call_paths import ELLIPSIS, Segment, SegmentKind, append_segment, parse_call_path

TREE_DIMENSIONS = ("call_path", "agent", "tool")
MAX_NODES = 300
MAX_SUBTOTALS = 50
_FLAGS = ("cost_is_partial", "cost_is_approximate")
_get_measures = attrgetter(*MEASURES)

type _NodeKey = tuple[NodeKind, str]
_OMITTED: _NodeKey = ("omitted", "")


@dataclass
class _Branch:
    rows: list[UsageRow] = field(default_factory=list)
    """The node's own groups, and those of its descendants."""
    own_rows: list[UsageRow] = field(default_factory=list)
    children: dict[_NodeKey, _Branch] = field(default_factory=dict)


def sum_rows(rows: Sequence[UsageRow], **dimensions: str) -> UsageRow:
    sums = dict(zip(MEASURES, map(sum, zip(*map(_get_measures, rows), strict=True)), strict=True))
    return UsageRow.model_validate(
        sums | {flag: any(getattr(row, flag) for row in rows) for flag in _FLAGS} | dimensions
    )


def sum_by_dimensions(rows: Sequence[UsageRow], dimensions: Sequence[str]) -> list[UsageRow]:
    """Return a row for each combination of `dimensions`, by descending cost."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in dimensions)].append(row)
    sums = [sum_rows(groups[key], **dict(zip(dimensions, key, strict=True))) for key in sorted(groups)]
    return sorted(sums, key=lambda row: -row.billed_cost_usd)


def list_subtotals(usage: UsageReport, label: str) -> list[LabelSubtotal]:
    rows = sum_by_dimensions(usage.rows, [label])
    subtotals = [LabelSubtotal(name=row[label], total=sum_rows([row])) for row in rows[:MAX_SUBTOTALS]]
    if omitted := [*rows[MAX_SUBTOTALS:], *_compute_remainder(usage)]:
        subtotals.append(LabelSubtotal(name=None, total=sum_rows(omitted)))
    return subtotals


def build_tree(usage: UsageReport) -> list[CostNode]:
    """`usage` is grouped by at least `TREE_DIMENSIONS`. The costliest paths get the first `MAX_NODES` nodes."""
    root, node_count = _Branch(), 0
    paths: list[tuple[UsageRow, Sequence[_NodeKey]]] = [(row, [_OMITTED]) for row in _compute_remainder(usage)]
    paths += [(row, resolve_path(row["call_path"], row["agent"], row["tool"])) for row in usage.rows]
    for row, keys in paths:
        branch = root
        root.rows.append(row)
        for key in keys:
            if key not in branch.children and (node_count := node_count + 1) > MAX_NODES:
                key = _OMITTED
            branch = branch.children.setdefault(key, _Branch())
            branch.rows.append(row)
            if key == _OMITTED:
                break
        branch.own_rows.append(row)
    return list(_iter_nodes(root))


def resolve_path(call_path: str, agent: str, tool: str) -> list[Segment]:
    """Return the segments of `call_path`, followed by `agent` and `tool` unless the path accounts for them."""
    segments = parse_call_path(call_path)
    if any(segment.name == ELLIPSIS for segment in segments):  # the omitted middle may contain them
        return segments
    names = {segment.name for segment in segments}
    if tool != agent and all(segment.kind == "agent" for segment in segments):  # a path without the tool prefix
        segments = [Segment("tool", tool) if segment.name == tool else segment for segment in segments]
    labels: list[tuple[SegmentKind, str]] = [("agent", agent), ("tool", tool)]
    for kind, name in labels:
        # A path stores a long name shortened.
        if name and (segment := parse_call_path(append_segment("", kind, name))[0]).name not in names:
            segments.append(segment)
    return segments


def _iter_nodes(root: _Branch) -> Iterator[CostNode]:
    stack: list[tuple[_NodeKey, int, _Branch]] = [(("run", ""), 0, root)]
    while stack:
        (kind, name), depth, branch = stack.pop()
        own = sum_rows(branch.own_rows) if branch.own_rows else None
        yield CostNode(kind=kind, name=name, depth=depth, total=sum_rows(branch.rows), own=own)
        children = sorted(branch.children.items(), key=lambda item: (item[0] == _OMITTED, -_sum_cost(item[1])))
        stack += [(key, depth + 1, child) for key, child in reversed(children)]


def _sum_cost(branch: _Branch) -> Decimal:
    return sum((row.billed_cost_usd for row in branch.rows), Decimal(0))


def _compute_remainder(usage: UsageReport) -> list[UsageRow]:
    """Return the sum of the groups that the query's limit excluded, if any. It has the flags of the total."""
    if not usage.truncated:
        return []
    total, listed = sum_rows([usage.total]), sum_rows(usage.rows)
    return [total.model_copy(update={name: getattr(total, name) - getattr(listed, name) for name in MEASURES})]
