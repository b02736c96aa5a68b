"""The filter of the scopes that are near a limit. A process need not wait before its first call in any other scope."""

import logging
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import date, datetime
from math import inf
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.utilization import query_spending
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.budget_protocol import SCOPE_FIELDS, ScopeFilter

log = logging.getLogger("tokenbook.budgets")

NEAR_LIMIT_SHARE = 0.8
MAX_FILTER_SCOPES = 100_000  # more would make over 30% of the other scopes false positives
_MIN_REFRESH_SECONDS = 30.0
_MAX_REFRESH_SECONDS = 240.0
_MAX_AGE_SECONDS = 300.0
_REFRESH_COST_FACTOR = 30  # the interval between refreshes, as a multiple of the duration of one


class EncodedFilter(NamedTuple):
    salt: str
    bits: str


class _Build(NamedTuple):
    encoded: EncodedFilter | None
    day: date | None
    started_at: float


class NearLimitFilter:
    """Builds the filter on a thread of its own, because that reads the spend of every scope."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._executor = ThreadPoolExecutor(1, "tokenbook-budget-filter")
        self._future: Future[None] | None = None
        self._build = _Build(None, None, -inf)
        self._refresh_at = -inf
        self._scopes_hash: int | None = None

    def get_filter(self, budgets: BudgetSet, now: datetime) -> EncodedFilter | None:
        """Return None if there is no recent filter. Never blocks."""
        if time.monotonic() >= self._refresh_at and (self._future is None or self._future.done()):
            self._future = self._executor.submit(self._refresh_filter, budgets, now)
        encoded, day, started_at = self._build
        return encoded if day == now.date() and time.monotonic() - started_at < _MAX_AGE_SECONDS else None

    def _refresh_filter(self, budgets: BudgetSet, now: datetime) -> None:
        started_at = time.monotonic()
        try:
            scopes = query_spending(self._db, budgets, now, NEAR_LIMIT_SHARE).select(SCOPE_FIELDS).unique()
            encoded = self._encode_scopes(scopes) if scopes.height <= MAX_FILTER_SCOPES else None
            self._build = _Build(encoded, now.date(), started_at)
        except Exception:
            log.exception("Cannot list the scopes that are near a budget's limit")
        interval = max(_REFRESH_COST_FACTOR * (time.monotonic() - started_at), _MIN_REFRESH_SECONDS)
        self._refresh_at = started_at + min(interval, _MAX_REFRESH_SECONDS)

    def _encode_scopes(self, scopes: pl.DataFrame) -> EncodedFilter:
        """An unchanged filter keeps its salt, so that processes do not fetch it again."""
        previous_hash, self._scopes_hash = self._scopes_hash, hash(tuple(scopes.hash_rows().sort()))
        if self._build.encoded and self._scopes_hash == previous_hash:
            return self._build.encoded
        salt, rows = secrets.token_hex(8), scopes.select(pl.all().replace("", None)).rows()
        return EncodedFilter(salt, ScopeFilter.from_scopes(salt, rows).encode())
