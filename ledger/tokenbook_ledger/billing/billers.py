"""Adds to rows of usage the provider and the account whose bill has them. The view `billed_hours` defines both."""

from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.rollups import Grain

SOURCE_COLUMNS = ("provider", "account", "category", "model")
_MIDDAY_CHANGES_SQL = """
SELECT count() FROM gateways ARRAY JOIN [since, until] AS bound
WHERE bound > {start:DateTime} AND bound < {end:DateTime} AND bound != toStartOfDay(bound)"""


def choose_biller_grain(db: Database, period: Period) -> Grain:
    """Return `hour` if a gateway's route starts or ends within a day of `period`, and otherwise `day`."""
    return "hour" if db.query_value(_MIDDAY_CHANGES_SQL, {"start": period.start, "end": period.end}) else "day"


def build_biller_join(binder: QueryBinder, usage_sql: str, period: Period, grain: Grain) -> str:
    """Return a table expression with `biller` and `payer`. `usage_sql` must select `grain` and `SOURCE_COLUMNS`.

    The caller must use `retry_stale_reads`: the query fails on a row without a match, whose write is unfinished or
    concurrent. The check is part of `biller`, so that a filter on that column cannot discard the row before it.
    """
    keys = ", ".join((grain, *SOURCE_COLUMNS))
    billers_sql = (
        f"SELECT DISTINCT {keys}, biller AS matched_biller, payer, true AS is_matched FROM billed_hours"
        f" WHERE {binder.build_period_condition('hour', period.start, period.end)}"
    )
    return (
        "(SELECT *, if(throwIf(NOT is_matched, 'An event has no biller'), '', matched_biller) AS biller"
        f" FROM ({usage_sql}) AS usage ANY LEFT JOIN ({billers_sql}) AS billers USING ({keys}))"
    )
