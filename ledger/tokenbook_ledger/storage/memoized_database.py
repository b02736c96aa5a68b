"""Lets the reports of one page share their queries of seals, freshness and losses."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, override

from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database, Params


class MemoizedDatabase(Database):
    """A view of `db` that runs each distinct `query_rows` once. Use it for one request, and only to read."""

    def __init__(self, db: Database) -> None:
        vars(self).update(vars(db))
        self._db = db
        self._results: dict[str, list[dict[str, Any]]] = {}
        self._locks = defaultdict[str, threading.Lock](threading.Lock)

    @override
    def query_rows(self, sql: str, params: Params = None, settings: Params = None) -> list[dict[str, Any]]:
        key = repr((sql, params, settings))
        with self._locks[key]:
            if (rows := self._results.get(key)) is None:
                with self._discard_results_on_error():
                    rows = self._results[key] = self._db.query_rows(sql, params, settings)
        return [dict(row) for row in rows]

    @override
    def _run_read[T](self, read: Callable[[Params], T], settings: Params) -> T:
        with self._discard_results_on_error():
            return self._db._run_read(read, settings)

    @contextmanager
    def _discard_results_on_error(self) -> Iterator[None]:
        """The failed query may have been built from an outdated result."""
        try:
            yield
        except DATABASE_ERRORS:
            self._results.clear()
            raise
