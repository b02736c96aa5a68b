"""Each prompt segment's share of the input tokens, estimated from the sampled calls."""

from typing import Any

from tokenbook_ledger.rag.results import SegmentRow, SegmentShares
from tokenbook_ledger.rag.sources import build_samples_sql
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS, QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads
from tokenbook_schemas.segments import SEGMENTS

MAX_ROWS = 10_000


@retry_stale_reads
def query_segment_shares(db: Database, query: UsageQuery) -> SegmentShares:
    """Group by `query.group_by`, or by default by day."""
    names = query.get_group_names() or ["day"]
    SegmentRow.check_dimensions(names)
    binder = QueryBinder(db, query.tenant)
    values = [f"value_{index}" for index in range(len(names))]
    dimensions = ", ".join(
        f"{binder.resolve_dimension(name)} AS {value}" for name, value in zip(names, values, strict=True)
    )
    times = ", ".join(["''", *(value for name, value in zip(names, values, strict=True) if name in TIME_DIMENSIONS)])
    measures = {"sampled": "count()", "total_weight": "sum(weight)"}
    measures |= {f"sum_{name}": f"sum(weight * estimated_{name}_tokens)" for name in SEGMENTS}
    columns = ", ".join([dimensions, "weight", *(f"estimated_{name}_tokens" for name in SEGMENTS)])
    groups_sql = f"""SELECT {", ".join([*values, *(f"{sql} AS {name}" for name, sql in measures.items())])}
        FROM ({build_samples_sql(binder, query, columns, names)}) GROUP BY ALL"""
    limit = min(query.limit or MAX_ROWS, MAX_ROWS)
    sql = f"""SELECT [{", ".join(values)}] AS keys, any([{times}]) AS times,
            {", ".join(f"sum({name}) AS {name}" for name in measures)}
        FROM ({groups_sql}) GROUP BY GROUPING SETS ((keys), ())
        ORDER BY grouping(keys) DESC, times, total_weight DESC, keys LIMIT {limit + 2}"""
    total, *groups = db.query_rows(sql, binder.params, QUERY_LIMITS) or [{}]
    rows = [_build_row(group, dict(zip(names, group["keys"], strict=True))) for group in groups[:limit]]
    return SegmentShares(rows=rows, total=_build_row(total, {}) if groups else None, truncated=len(groups) > limit)


def _build_row(group: dict[str, Any], labels: dict[str, str]) -> SegmentRow:
    input_tokens, call_count = sum(group[f"sum_{name}"] for name in SEGMENTS), group["total_weight"]
    fields = {"sampled_calls": group["sampled"], "estimated_calls": round(call_count)}
    fields["estimated_input_tokens_per_call"] = round(input_tokens / call_count)
    for name in SEGMENTS:
        fields[f"estimated_{name}_share"] = round(group[f"sum_{name}"] / (input_tokens or 1), 4)
        fields[f"estimated_{name}_tokens_per_call"] = round(group[f"sum_{name}"] / call_count)
    return SegmentRow.model_validate(labels | fields)
