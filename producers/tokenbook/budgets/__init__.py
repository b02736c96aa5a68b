"""Enforces budgets with grants, which a background thread obtains from the console. No function here blocks."""

import os
from collections.abc import Mapping
from sys import is_finalizing
from typing import Any

from tokenbook import attribution, delivery, faults, settings
from tokenbook.budgets import unchecked_calls
from tokenbook.budgets.admission import BudgetPending, Events, Reservation
from tokenbook.budgets.state import UNKNOWN_STATUS, BudgetExceeded, BudgetStatus
lazy from tokenbook.budgets.poller import BudgetPoller

__all__ = [
    "BudgetExceeded",
    "BudgetPending",
    "BudgetStatus",
    "Reservation",
    "add_usage",
    "admit_call",
    "check_budget",
    "check_settings",
    "configure_budgets",
]

_TRUE_VALUES = frozenset({"1", "true", "yes", "on"})
_FALSE_VALUES = frozenset({"0", "false", "no", "off"})

enforcing: bool | None = None  # None until configured
_url_and_token: tuple[str | None, str | None] = (None, None)
_pollers: dict[int, BudgetPoller] = {}  # by pid, so that a child never uses its parent's grants


def configure_budgets(
    *,
    enforce: bool | None = None,
    max_unchecked_calls: int | None = None,
    url: str | None = None,
    token: str | None = None,
) -> None:
    """Each argument defaults to its variable. Raises `ValueError` for an invalid setting."""
    global enforcing, _url_and_token
    if enforce is None:
        value = settings.read_variable("ENFORCE_BUDGETS") or "false"
        if value.lower() not in _TRUE_VALUES | _FALSE_VALUES:
            raise ValueError(f"TOKENBOOK_ENFORCE_BUDGETS must be true or false, not {value!r}")
        enforce = value.lower() in _TRUE_VALUES
    url = url.strip() if url else settings.read_variable("URL")
    token = token.strip() if token else settings.read_variable("TOKEN")
    if enforce and not (url and token):
        raise ValueError("enforcing budgets needs the console's address and a token: TOKENBOOK_URL and TOKENBOOK_TOKEN")
    unchecked_calls.max_calls = unchecked_calls.resolve_max_calls(max_unchecked_calls)
    if (url, token) != _url_and_token:
        _url_and_token = url, token
        while _pollers:
            _pollers.popitem()[1].stop()
    if enforce:
        _ensure_poller()
    enforcing = enforce


def check_settings() -> None:
    """If budgets are not configured yet, raise `ValueError` for an invalid variable, which a call could only log."""
    if enforcing is None:
        configure_budgets()


def check_budget(tenant: object = None, feature: object = None, user_id: object = None) -> BudgetStatus:
    """Return the status of the applicable budget with the least remaining; it is falsy once that budget is spent.

    The arguments default to the current tags. Never blocks, never raises, and reserves nothing.
    """
    labels = attribution.normalize_labels({"tenant": tenant, "feature": feature, "user_id": user_id})
    if enforcing is None:
        _configure_from_environment()
    try:
        return _ensure_poller().enforcer.get_status(attribution.scope.get().labels | labels)
    except ValueError as error:
        faults.log_warning("budget settings", "budgets are not checked: %s", error)
    except Exception:
        faults.report_exception("budgets")
    return UNKNOWN_STATUS


def admit_call(event_fields: Mapping[str, Any], pending: BudgetPending | None = None) -> Reservation | None:
    """Return the call's reservation, or None if enforcement is off. Raises only `BudgetExceeded` or `BudgetPending`.

    `pending` is the exception of this call's previous try. It limits the total wait.
    """
    if enforcing is None:
        _configure_from_environment()
    if not enforcing or is_finalizing():  # the poller's thread has stopped, possibly with the lock held
        return None
    try:
        return (_pollers.get(os.getpid()) or _ensure_poller()).enforcer.admit_call(event_fields, pending)
    except BudgetExceeded, BudgetPending:
        raise
    except Exception:
        faults.report_exception("budgets")
        return None


def add_usage(events: Events) -> None:
    """Count emitted `events` that have no reservation. Never raises, and is safe in a finalizer."""
    if enforcing:
        try:
            _ensure_poller().enforcer.submit_events(None, events)
        except Exception:
            faults.report_exception("budgets")


def _configure_from_environment() -> None:
    """For a process that never calls `init`. Logs an invalid setting, since raising would fail the metered call."""
    global enforcing
    try:
        configure_budgets()
    except ValueError as error:
        enforcing = False
        faults.log_warning("budget settings", "budgets are not enforced: %s", error)


def _ensure_poller() -> BudgetPoller:
    pid = os.getpid()
    if pid not in _pollers:
        url, token = _url_and_token
        if not url or not token:
            raise ValueError("set TOKENBOOK_URL and TOKENBOOK_TOKEN")
        base_url = settings.resolve_settings(url=url, token=token).destination
        inherited = _pollers.copy()
        poller = BudgetPoller(base_url, token, parent=next(iter(inherited.values()), None))
        if _pollers.setdefault(pid, poller) is poller:
            for parent_pid in inherited:
                del _pollers[parent_pid]
            poller.start()
    return _pollers[pid]


def _release_grants() -> None:
    if poller := _pollers.get(os.getpid()):
        poller.release_grants()


delivery.after_exit_flush_callbacks.append(_release_grants)
