import json
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import inf

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.health.worker_reports import WorkerReport
from tokenbook_ledger.storage.database import DATABASE_ERRORS
from tokenbook_ledger.storage.errors import get_permanent_cause

log = logging.getLogger("tokenbook.worker")

HEARTBEAT_TIMEOUT_SECONDS = 120
_LOG_REPEAT_INTERVAL_SECONDS = 60
_REQUEST_URL = re.compile(r" with url: \S+")  # urllib3 quotes every setting of the query


@dataclass
class _Problem:
    since: float
    logged_at: float
    permanent_cause: str | None


class Health:
    """Thread-safe. Logs a problem when it starts, once a minute while it lasts, and when it ends."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_heartbeat_at: float | None = None
        self._problems: dict[str, _Problem] = {}
        self.is_ready = False
        """Set once the worker has joined its group."""

    def record_heartbeat(self) -> None:
        self._last_heartbeat_at = self._clock()

    def report_outage(self, service: str, error: object) -> None:
        """`service` is `ClickHouse` or `Kafka`. The worker stays healthy, since only waiting helps."""
        if self._should_log(service, None):
            log.warning("Waiting for %s: %s", service, _REQUEST_URL.sub("", str(error)))

    def report_failure(self, operation: str, cause: str, error: object) -> None:
        """Fail the health check until `report_success`. Only `cause` is public; `error` goes to the log."""
        if self._should_log(operation, cause):
            traceback = error if isinstance(error, BaseException) and not isinstance(error, DATABASE_ERRORS) else None
            detail = _REQUEST_URL.sub("", str(error))
            log.error("%s fails with %s, and is retried: %s", operation.capitalize(), cause, detail, exc_info=traceback)

    def report_error(self, operation: str, error: BaseException) -> None:
        """Report a ClickHouse outage, or else a failure of `operation`."""
        if cause := get_permanent_cause(error):
            self.report_failure(operation, cause, error)
        else:
            self.report_outage("ClickHouse", error)

    def report_success(self, *services_or_operations: str) -> None:
        for name in services_or_operations:
            if problem := self._problems.pop(name, None):
                log.info("Recovered after %.0f s: %s.", self._clock() - problem.since, name)

    @property
    def state(self) -> str:
        """`stuck`, `failing`, `waiting for ClickHouse`, `waiting for Kafka`, `starting` or `ok`."""
        if self._last_heartbeat_at is not None and self._clock() - self._last_heartbeat_at > HEARTBEAT_TIMEOUT_SECONDS:
            return "stuck"
        if self.failures:
            return "failing"
        for service in ("ClickHouse", "Kafka"):
            if service in self._problems:
                return f"waiting for {service}"
        return "ok" if self.is_ready else "starting"

    @property
    def failures(self) -> dict[str, str]:
        """The cause for each operation that fails."""
        problems = self._problems.copy()
        return {name: problem.permanent_cause for name, problem in problems.items() if problem.permanent_cause}

    @property
    def is_healthy(self) -> bool:
        return self.state not in ("stuck", "failing")

    def build_report(self) -> WorkerReport:
        outages = sorted(name for name, problem in self._problems.copy().items() if not problem.permanent_cause)
        name = f"{socket.gethostname()}:{os.getpid()}"
        return WorkerReport(name, datetime.now(UTC), outages, self.failures, is_stuck=self.state == "stuck")

    def _should_log(self, name: str, cause: str | None) -> bool:
        now = self._clock()
        problem = self._problems.setdefault(name, _Problem(now, -inf, cause))
        if now - problem.logged_at < _LOG_REPEAT_INTERVAL_SECONDS and cause == problem.permanent_cause:
            return False
        problem.logged_at, problem.permanent_cause = now, cause
        return True


@contextmanager
def serve_health(health: Health, host: str, port: int) -> Iterator[int]:
    """Serve `/healthz` and `/livez` on a separate thread, which responds while the event loop is blocked."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            if self.path not in ("/healthz", "/livez"):
                self.send_error(404)
                return
            state, failures = health.state, health.failures
            is_passing = health.is_healthy if self.path == "/healthz" else state != "stuck"
            self.send_response(200 if is_passing else 503)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"status": state} | ({"failures": failures} if failures else {})).encode())

        def log_message(self, format: str, *args: object) -> None:
            """Suppress the access log."""

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --port.") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="tokenbook-health", daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
