"""Runs an enforcer's exchanges with the console on a background thread."""

import time
from _queue import Empty, SimpleQueue  # re-entrant, so safe in a finalizer; gevent replaces the one in `queue`
from _thread import RLock
from contextlib import suppress
from typing import Any

from tokenbook import delivery, faults
from tokenbook.budgets.enforcer import MIN_INTERVAL_SECONDS, Enforcer
from tokenbook.console_api import ConsoleApi, ConsoleApiError
from tokenbook.delivery import forking

REQUEST_TIMEOUT_SECONDS = 8.0  # below `MAX_WAIT_SECONDS`
EXIT_TIMEOUT_SECONDS = 2.0
MAX_CLOCK_SKEW_SECONDS = 60.0
_FINAL_EXCHANGES = 2  # the first may have to fetch the rates of the last call
_OLDER_CONSOLE = "the console is older than this library, or TOKENBOOK_URL is not its address; upgrade the console"
_FAILURE_HINTS = frozendict(
    {
        "HTTP 400": "this machine's clock is more than a day from the console's",
        "HTTP 401": "the console does not accept TOKENBOOK_TOKEN",
        "HTTP 403": "TOKENBOOK_TOKEN needs the ingest scope",
        "HTTP 404": _OLDER_CONSOLE,
        "HTTP 405": _OLDER_CONSOLE,
        "HTTP 422": _OLDER_CONSOLE,
    }
)


class BudgetPoller:
    """Belongs to one process. A forked child creates its own, with `parent`."""

    def __init__(self, url: str, token: str, parent: BudgetPoller | None = None) -> None:
        self.enforcer: Enforcer = Enforcer(self._request_poll, parent=parent.enforcer if parent else None)
        self._api = ConsoleApi(url, token)
        self._exchange_lock = RLock()
        self._wakeup_queue: SimpleQueue[None] = SimpleQueue()
        self._is_running = True

    def start(self) -> None:
        forking.load_gevent_dependencies()
        try:
            forking.start_background_thread(self._run_loop)
        except RuntimeError:  # the interpreter is shutting down
            self.enforcer.is_unreachable = True
            faults.report_exception("budgets")

    def stop(self) -> None:
        self._is_running = False
        self._request_poll()

    def release_grants(self) -> None:
        """Report the final spend and return the grants, so that other processes need not wait for them to expire."""
        if not self._exchange_lock.acquire(timeout=EXIT_TIMEOUT_SECONDS):
            return
        try:
            for _ in range(_FINAL_EXCHANGES):
                if self.enforcer.is_unreachable or not self.enforcer.has_open_claims():
                    break
                self._run_exchange(EXIT_TIMEOUT_SECONDS, is_final=True)
        finally:
            self._exchange_lock.release()

    def _request_poll(self) -> None:
        if self._wakeup_queue.empty():
            self._wakeup_queue.put(None)

    def _run_loop(self) -> None:
        sleep = forking.get_unpatched_attribute("time", "sleep")
        while self._is_running:
            try:
                delay = self.enforcer.get_next_exchange_time() - time.monotonic()
                if delay <= 0:
                    with self._exchange_lock:
                        self._run_exchange(REQUEST_TIMEOUT_SECONDS)
                    continue
                # Each call wakes this thread, so it pauses first: a busy process has few wake-ups.
                sleep(min(delay, MIN_INTERVAL_SECONDS / 10))
                with suppress(Empty):
                    self._wakeup_queue.get(timeout=max(delay - MIN_INTERVAL_SECONDS / 10, 0))
            except Exception:
                faults.report_exception("budgets")
                sleep(1)

    def _run_exchange(self, timeout: float, *, is_final: bool = False) -> None:
        try:
            exchange = self.enforcer.begin_exchange(delivery.get_acknowledged_time(), is_final=is_final)
            response = self._api.fetch_json("/v1/budgets/state", exchange.body, timeout)
            _log_response_warnings(response)
            self.enforcer.finish_exchange(exchange, response)
            return
        except ConsoleApiError as error:
            hint = _FAILURE_HINTS.get(str(error), "check the console and TOKENBOOK_URL")
            message = "budgets are not refreshed, so calls may exceed them (%s): %s"
            if self._is_running:
                faults.log_warning("budget state", message, error, hint)
        except Exception:
            faults.report_exception("budgets")
        self.enforcer.fail_exchange()


def _log_response_warnings(response: dict[str, Any]) -> None:
    if abs(skew_seconds := response["clock_skew_seconds"]) > MAX_CLOCK_SKEW_SECONDS:
        message = "this machine's clock differs from the console's by %.0f s, so calls may count in the wrong period"
        faults.log_warning("budget clock", message, skew_seconds)
    if not all(grant["is_permitted"] for grant in response["grants"]):
        message = "TOKENBOOK_TOKEN is restricted to one tenant, so budgets outside that tenant are not checked"
        faults.log_warning("budget token", message)
