"""Free-form SQL without the API, and queries that exceed its limits."""

from tokenbook_ledger.reporting.free_sql import run_sql
from tokenbook_ledger.reporting.results import SqlResult
from tokenbook_ledger.storage.limited_database import QueryCapacity, RequestDatabase

ENDLESS_SQL = "SELECT count() FROM system.numbers WHERE NOT sleep(0.05)"
"""Uses almost no CPU."""
LARGE_MEMORY_SQL = "SELECT length(groupArray(number)) FROM numbers(200000000)"
"""Needs 1.6 GB."""
ENDLESS_COUNT_SQL = "SELECT count() FROM system.processes WHERE query LIKE '%system.' || 'numbers%'"


def count_endless_queries(db):
    return db.query_value(ENDLESS_COUNT_SQL)


def run_free_sql(db, sql, limits=None, **options):
    return SqlResult.model_validate_json(run_sql(RequestDatabase(db, QueryCapacity(limits)), sql, **options))
