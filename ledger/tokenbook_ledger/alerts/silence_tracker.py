"""Stores the changes that are due when a silence or an acknowledgement begins or ends."""

import logging
from collections.abc import Sequence
from datetime import datetime

from tokenbook_ledger.alerts import messages, silence_store, store
from tokenbook_ledger.alerts.past_selections import add_missing_selections
from tokenbook_ledger.alerts.silence_changes import compute_silence_change
from tokenbook_ledger.periods import MAX_TIMESTAMP
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import Channel

log = logging.getLogger("tokenbook.alerts")


class SilenceTracker:
    """Runs no query until an alert or a silence changes or one expires, and none in a ledger that never had one."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._checked_version: tuple[int, int] | None = None
        self._next_expiry = MAX_TIMESTAMP

    def store_due_changes(self, revision: int, record_count: int, channels: Sequence[Channel], now: datetime) -> bool:
        """Return whether changes were stored. `record_count` is `StoreVersion.silence_record_count`."""
        if not record_count or ((revision, record_count) == self._checked_version and now < self._next_expiry):
            return False
        self._checked_version = None
        silences, alerts = silence_store.load_unexpired(self._db, now), store.load_active_alerts(self._db)
        due_alerts = [alert for alert in alerts if compute_silence_change(alert, silences, channels, now)]
        if not due_alerts:
            self._checked_version = (revision, record_count)
            self._next_expiry = min((silence.expires_at for silence in silences), default=MAX_TIMESTAMP)
            return False
        add_missing_selections(self._db, due_alerts)  # they derive from `at`, which a repeat replaces
        changes = [change for alert in due_alerts if (change := compute_silence_change(alert, silences, channels, now))]
        if not store.commit_changes(self._db, changes, revision):
            return False
        for change in changes:
            log.info("%s %s", messages.format_headline(change), change.note)
        return True
