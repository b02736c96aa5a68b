"""Tells whether any budget sets `user_id`. Only then are the rollups by user worth their cost."""

from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.rule_sets import LATEST_DIGEST_SQL
from tokenbook_ledger.storage.write_monitor import WriteMonitor

_POLL_INTERVAL_SECONDS = 60
_HAS_USER_BUDGETS_SQL = f"""
SELECT EXISTS (SELECT 1 FROM stored_budgets WHERE user_id != '') OR EXISTS (
    SELECT 1 FROM alert_rule_sets WHERE digest = ({LATEST_DIGEST_SQL})
        AND arrayExists(budget -> JSONExtractString(budget, 'user_id') != '', JSONExtractArrayRaw(body, 'budget')))
"""


class UserBudgetMonitor:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._monitor = WriteMonitor(db, ["budget_records", "alert_rule_sets"], _POLL_INTERVAL_SECONDS)
        self._has_user_budgets = False

    def has_user_budgets(self) -> bool:
        if self._monitor.is_due:
            with self._monitor.track_poll():
                self._has_user_budgets = bool(self._db.query_value(_HAS_USER_BUDGETS_SQL))
        return self._has_user_budgets
