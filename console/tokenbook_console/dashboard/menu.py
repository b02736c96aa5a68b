"""Builds the menu's links, which keep the period and the provider of the current page."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from fastapi import Request

from tokenbook_console.dashboard.selection import PERIOD_PARAMETERS, Selection, build_link
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DAY, Period

_FILTERED_PATHS = ("/", "/explore", "/calls", "/runs", "/rag")
_RATES_PATH, _RECONCILIATION_PATH = "/rates", "/reconciliation"
_MONTHS_PATH = "/months"


@dataclass(frozen=True)
class Menu:
    params: Mapping[str, Any]
    """The period's parameters, and the filters."""
    sets_selection: bool
    """False for a page without a period, such as a call's. `app.js` then keeps the previous page's links."""
    account: str | None = None
    """The account of the Bills page. The pages of rates and months only pass it on."""

    @classmethod
    def from_request(cls, request: Request, context: Mapping[str, Any]) -> Self:
        """The source is `menu_params` or `selection` in the template's `context`, or else the query string."""
        account = request.query_params.get("account") or None
        if "menu_params" in context:
            return cls(context["menu_params"], True, account)
        if isinstance(selection := context.get("selection"), Selection):
            return cls(selection.params, True)
        params = {name: value for name in (*PERIOD_PARAMETERS, "provider") if (value := request.query_params.get(name))}
        return cls(params, bool(params or account), account)

    def build_url(self, path: str) -> str:
        if path in _FILTERED_PATHS:
            return build_link(path, self.params)
        period_params = {name: self.params[name] for name in PERIOD_PARAMETERS if self.params.get(name)}
        provider, account_params = self.params.get("provider"), {"account": self.account}
        if path == _RATES_PATH:
            return build_link(path, period_params | {"provider": provider} | account_params)
        if path == _MONTHS_PATH:
            return build_link(
                path + _build_month_segment(_expand_to_days(period_params)), {"provider": provider} | account_params
            )
        if path == _RECONCILIATION_PATH:
            has_one_provider = isinstance(provider, str) or len(provider or ()) == 1
            provider_params = {"provider": provider} if has_one_provider else {}
            return build_link(path, _expand_to_days(period_params) | provider_params | account_params)
        return path


def _build_month_segment(days: Mapping[str, Any]) -> str:
    """Return a path segment such as `/2026-12` if one month contains `days`, or else an empty string."""
    with suppress(UserError, KeyError):
        period = Period.parse(str(days["from"]), str(days["to"]))
        if (month := f"{period.start:%Y-%m}") == f"{period.end - timedelta.resolution:%Y-%m}":
            return f"/{month}"
    return ""


def _expand_to_days(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `from` and `to` for the UTC days that cover the period, since bills have no finer grain."""
    texts = {name: str(value) for name, value in params.items()}
    if "since" not in texts and all(len(text) <= len("2027-01-31") for text in texts.values()):
        return texts
    days = {}
    with suppress(UserError):  # The page that received an invalid period reports it.
        period = Period.parse(texts.get("from"), texts.get("to"), texts.get("since"))
        if texts.keys() & {"from", "since"}:
            days["from"] = period.start.date()
        if "to" in texts:
            days["to"] = (period.end - timedelta.resolution).date() + DAY
    return days
