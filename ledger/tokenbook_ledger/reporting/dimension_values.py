"""Queries the distinct values of dimensions: suggestions for a filter, and the number of groups."""

from collections.abc import Sequence
from dataclasses import replace

from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS, QueryBinder
from tokenbook_ledger.reporting.filters import ENUMERATED_VALUES, build_filter_key
from tokenbook_ledger.reporting.group_sums import list_key_names
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads


@retry_stale_reads
def suggest_values(db: Database, query: UsageQuery, name: str, search: str, limit: int) -> list[str]:
    """Return the values that contain `search`, by descending cost or time. The filters on `name` do not apply."""
    if name in ENUMERATED_VALUES:
        return [value for value in ENUMERATED_VALUES[name] if search.lower() in value]
    own_keys = (build_filter_key(name), build_filter_key(name, is_negated=True))
    filters = {key: values for key, values in query.filters.items() if key not in own_keys}
    binder = QueryBinder(db, query.tenant)
    source = _build_source_sql(binder, replace(query, group_by=[name], filters=filters), [query.period])
    order = "key_0 DESC" if name in TIME_DIMENSIONS else "sum(billed_cost_usd) DESC, sum(calls) DESC, key_0"
    rows = db.query_rows(
        f"SELECT key_0 FROM ({source}) WHERE key_0 != ''"
        f" AND positionCaseInsensitiveUTF8(key_0, {binder.bind_value(search)}) > 0"
        f" GROUP BY key_0 ORDER BY {order} LIMIT {int(limit)}",
        binder.params,
        QUERY_LIMITS,
    )
    return [row["key_0"] for row in rows]


@retry_stale_reads
def find_stored_values(db: Database, name: str, values: Sequence[str], tenant: str | None) -> set[str]:
    """Return those of `values` that an event of any time has."""
    binder, query = QueryBinder(db, tenant), UsageQuery([name], {build_filter_key(name): values})
    sql = f"SELECT DISTINCT key_0 FROM ({_build_source_sql(binder, query, [Period()])}) LIMIT {len(values)}"
    return {row["key_0"] for row in db.query_rows(sql, binder.params, QUERY_LIMITS)}


@retry_stale_reads
def count_groups(db: Database, query: UsageQuery, periods: Sequence[Period]) -> int:
    """Count the groups of `query` that have an event in one of `periods`."""
    binder = QueryBinder(db, query.tenant)
    keys = ", ".join(list_key_names(len(query.get_group_names())))
    sql = f"SELECT uniqExact(({keys})) AS group_count FROM ({_build_source_sql(binder, query, periods)})"
    return int(db.query_rows(sql, binder.params, QUERY_LIMITS)[0]["group_count"])


def _build_source_sql(binder: QueryBinder, query: UsageQuery, periods: Sequence[Period]) -> str:
    keys = [f"{binder.resolve_dimension(name)} AS key_{index}" for index, name in enumerate(query.get_group_names())]
    condition = binder.build_filter_condition(query.filters)
    columns = f"{', '.join(keys)}, calls, billed_cost_usd"
    return " UNION ALL ".join(binder.build_union_sql(columns, period, condition) for period in periods)
