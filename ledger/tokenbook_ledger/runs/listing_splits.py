"""The SQL that finds the split keys: the runs or sessions that have several hourly rows to combine.

The links of the sealed days name the keys that they share, so only the keys of the open days are searched for in other
days. ClickHouse evaluates a scalar subquery once, but analyzes it again for each reference, so references are few.
"""

from collections.abc import Collection

from tokenbook_ledger.runs.listing_scope import RunScope
from tokenbook_ledger.runs.listing_seals import RUN_HOURS


def build_split_keys_sql(scope: RunScope) -> str:
    """Select the split keys, and their hours other than those of the open days and of the scanned rows.

    A key that has one row may be among them. It is then combined like any other.
    """
    sealed_days, open_days = scope.seals.days.keys(), scope.seals.open_days
    open_rows = f"FROM ({scope.build_hours_sql(['hour', 'tenant'], open_days)}) WHERE {scope.is_selected}"
    if not sealed_days:
        repeated_keys = f"SELECT key {open_rows} GROUP BY key HAVING count() > 1"
        return f"SELECT (groupArray(key), emptyArrayDateTime()) FROM ({repeated_keys})"

    start, end = scope.period_bounds
    scanned_rows = scope.build_hours_sql(["tenant"], scope.scanned_days - open_days)
    selects = [
        f"""SELECT member_keys AS keys, linked_hours AS hours {scope.build_days_clause(sealed_days)} AND is_link = true
            AND arrayExists(hour -> hour >= toStartOfHour({start}) AND hour < {end}, linked_hours)""",
        f"""SELECT [key], [] FROM (
                SELECT arrayJoin(arrayFlatten(open_keys)) AS key
                UNION ALL SELECT key FROM ({scanned_rows}) WHERE {scope.has_tenant} AND {scope.is_selected})
            GROUP BY key HAVING count() > 1""",
    ]
    # A key matters only if one of its rows is in scope: either the open one or a sealed one.
    is_in_scope = f"({scope.build_days_condition(open_days & scope.overlapping_days)} AND {scope.has_tenant})"
    if open_days & scope.overlapping_days:
        selects.append(_build_search_sql(scope, "open_keys[1]", sealed_days, "true"))
    if scope.tenant_filters or open_days - scope.overlapping_days:
        selects.append(_build_search_sql(scope, "open_keys[2]", scope.overlapping_days - open_days, scope.has_tenant))
    return f"""
        WITH (SELECT [groupArrayIf(key, {is_in_scope}), groupArrayIf(key, NOT {is_in_scope})] {open_rows}) AS open_keys
        SELECT (groupUniqArrayArray(keys), groupUniqArrayArray(hours)) FROM ({" UNION ALL ".join(selects)})"""


def _build_search_sql(scope: RunScope, keys: str, days: Collection[int], condition: str) -> str:
    """This reads every key of `days`, so it skips the check of the seals. An outdated row only adds a key."""
    key = f"{scope.query.unit}_key"
    return f"""SELECT [{key}], [hour] FROM {RUN_HOURS.table}
        WHERE is_row = true AND {scope.build_days_condition(days)} AND {condition}
            AND {key} IN (SELECT arrayJoin({keys}))"""
