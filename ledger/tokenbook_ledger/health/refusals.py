"""Counts the requests that the ingest API and the OTLP receiver refuse.

A row is one console's running total for an hour, so a repeated insert changes nothing. No secret or payload is stored:
every part of a key is a constant, a field of the event schema, or the name of a token.
"""

import logging
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from operator import attrgetter
from typing import NamedTuple
from uuid import uuid4

from tokenbook_ledger.health.results import RefusalCause, RefusalCount
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.threads import run_in_background

log = logging.getLogger("tokenbook.console")

MAX_KEYS_PER_HOUR = 200
MAX_UNSAVED_HOURS = 48
SAVE_INTERVAL_SECONDS = 5.0
OTHER_TOKENS = "(other)"
_SHUTDOWN_TIMEOUT_SECONDS = 5.0
_STORED_SQL = """
SELECT route, status, cause, field, token, sum(requests) AS request_count, max(last_at) AS latest_at
FROM ingest_refusals FINAL
WHERE hour >= toStartOfHour({since:DateTime64(6, 'UTC')})
    AND NOT (console_id = {console_id:UUID} AND hour IN {cached_hours:Array(DateTime('UTC'))})
GROUP BY ALL
"""


class RefusalKey(NamedTuple):
    route: str
    status: int
    cause: RefusalCause
    field: str = ""
    token: str = ""


class _Total(NamedTuple):
    requests: int
    last_at: datetime


class RefusalCounter:
    """The counts of one console. Thread-safe."""

    def __init__(self) -> None:
        self._console_id = uuid4()
        self._lock = threading.Lock()
        self._totals_by_hour: dict[datetime, dict[RefusalKey, _Total]] = {}
        self._saved: dict[tuple[datetime, RefusalKey], _Total] = {}

    def count_refusal(self, key: RefusalKey, now: datetime) -> None:
        """Does no I/O. Past `MAX_KEYS_PER_HOUR`, a new key loses its field and its token's name."""
        with self._lock:
            totals = self._totals_by_hour.setdefault(_get_hour(now), {})
            if key not in totals and len(totals) >= MAX_KEYS_PER_HOUR:
                key = key._replace(field="", token=key.token and OTHER_TOKENS)
            totals[key] = _Total(totals[key].requests + 1 if key in totals else 1, now)
            if len(self._totals_by_hour) > MAX_UNSAVED_HOURS:
                del self._totals_by_hour[min(self._totals_by_hour)]

    def save_counts(self, db: Database) -> None:
        """Write the changed totals in one insert. After an error, the next call writes them."""
        totals = self._copy_totals()
        rows = [
            {"hour": hour, "console_id": self._console_id, **key._asdict(), **total._asdict()}
            for (hour, key), total in totals.items()
            if self._saved.get((hour, key)) != total
        ]
        db.insert_rows("ingest_refusals", rows)
        self._saved = totals
        with self._lock:
            # The previous hour stays, so that a late increment does not restart its total.
            for hour in sorted(self._totals_by_hour)[:-2]:
                if all(totals.get((hour, key)) == total for key, total in self._totals_by_hour[hour].items()):
                    del self._totals_by_hour[hour]

    def query_counts(self, db: Database | None, since: datetime) -> list[RefusalCount]:
        """Return the stored counts with this console's unsaved ones, latest first. `db=None` reads only memory."""
        cached = self._copy_totals()
        totals = [(key, total) for (hour, key), total in cached.items() if hour >= _get_hour(since)]
        params = {"since": since, "console_id": str(self._console_id), "cached_hours": list({h for h, _ in cached})}
        for row in db.query_rows(_STORED_SQL, params) if db else ():
            total = _Total(row.pop("request_count"), row.pop("latest_at"))
            totals.append((RefusalKey(**row), total))
        return _sum_totals(totals)

    def _copy_totals(self) -> dict[tuple[datetime, RefusalKey], _Total]:
        with self._lock:
            return {
                (hour, key): total for hour, totals in self._totals_by_hour.items() for key, total in totals.items()
            }


def save_refusals_in_background(db: Database, counter: RefusalCounter) -> AbstractContextManager[None]:
    """Save at most every `SAVE_INTERVAL_SECONDS`, and once more on exit."""

    def save_until_stopped(stop: threading.Event) -> None:
        is_stopped = is_failing = False
        while not is_stopped:
            is_stopped = stop.wait(SAVE_INTERVAL_SECONDS)
            try:
                counter.save_counts(db)
                is_failing = False
            except DATABASE_ERRORS as error:
                if not is_failing:
                    log.warning("Cannot store the counts of refused requests, and will retry: %s", error)
                is_failing = True

    return run_in_background(save_until_stopped, "tokenbook-refusals", _SHUTDOWN_TIMEOUT_SECONDS)


def _get_hour(timestamp: datetime) -> datetime:
    return timestamp.astimezone(UTC).replace(minute=0, second=0, microsecond=0)


def _sum_totals(totals: Iterable[tuple[RefusalKey, _Total]]) -> list[RefusalCount]:
    sums: dict[RefusalKey, _Total] = {}
    for key, total in totals:
        previous = sums.get(key, _Total(0, total.last_at))
        sums[key] = _Total(previous.requests + total.requests, max(previous.last_at, total.last_at))
    counts = (RefusalCount(**key._asdict(), **total._asdict()) for key, total in sums.items())
    return sorted(counts, key=attrgetter("last_at"), reverse=True)
