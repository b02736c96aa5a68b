"""An admin API client with paging and retries.

No error includes a request header, a response body or an HTTP client exception, because each can contain the key.
"""

import json
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import httpx2
from pydantic import SecretStr
from pydantic_settings import BaseSettings
from tenacity import RetryCallState, retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from tokenbook_ledger.billing.bills.formats.layout import Layout
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_ledger.periods import DateRange, parse_timestamp
from tokenbook_ledger.retry_after import parse_retry_after

MAX_ATTEMPTS = 5
MAX_PAGES = 2000
_MAX_RESTARTS = 2
_MAX_RETRY_DELAY_SECONDS = 60

type _Params = Mapping[str, Any]
type _Headers = Mapping[str, str] | None


class RequestRejectedError(UserError):
    def __init__(self, provider: str, path: str, status: int) -> None:
        hint = f" Check that {provider.upper()}_ADMIN_KEY is an admin key." if status in (401, 403) else ""
        super().__init__(f"The {provider} admin API returned status {status} for {path}.{hint}")
        self.status = status


@dataclass(frozen=True)
class AdminReport:
    layout: Layout
    rows: list[dict[str, Any]]
    refreshed_at: datetime | None = None
    """When the provider last updated the data, if it reports that."""


class _TransientError(Exception):
    def __init__(self, description: str, retry_after: str = "") -> None:
        super().__init__(description)
        self.delay_seconds = parse_retry_after(retry_after, _MAX_RETRY_DELAY_SECONDS)


_IS_TRANSIENT = retry_if_exception_type(_TransientError)


def _compute_retry_delay(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, _TransientError)
    return wait_exponential(multiplier=0.5)(state) if error.delay_seconds is None else error.delay_seconds


@dataclass(frozen=True)
class AdminApi:
    provider: str
    http: httpx2.Client

    def fetch_report(self, layout: Layout, path: str, params: _Params, headers: _Headers = None) -> AdminReport:
        """Fetch all pages. Restart if a cursor is rejected, because cursors expire when the data is refreshed."""
        rows: list[dict[str, Any]] = []
        cursor: dict[str, str] = {}
        restart_count = 0
        for _ in range(MAX_PAGES):
            try:
                page = self._fetch_page(path, {**params, **cursor}, headers)
            except RequestRejectedError as error:
                if not cursor or error.status not in (400, 410) or restart_count == _MAX_RESTARTS:
                    raise
                rows, cursor, restart_count = [], {}, restart_count + 1
                continue
            rows += page["data"]
            if not page.get("has_more"):
                refreshed_at = page.get("data_refreshed_at")
                return AdminReport(layout, rows, parse_timestamp(refreshed_at) if refreshed_at else None)
            if not page.get("next_page") or page["next_page"] == cursor.get("page"):
                break
            cursor = {"page": page["next_page"]}
        raise Unavailable(f"The {self.provider} admin API did not return a last page for {path}.")

    def _fetch_page(self, path: str, params: _Params, headers: _Headers) -> dict[str, Any]:
        try:
            return self._request_page(path, params, headers)
        except _TransientError as error:
            problem = str(error)
        # Raised outside the `except` block, so that no traceback chains to the HTTP client's exception.
        raise Unavailable(f"The {self.provider} admin API failed {MAX_ATTEMPTS} times on {path}, last with {problem}.")

    @retry(retry=_IS_TRANSIENT, stop=stop_after_attempt(MAX_ATTEMPTS), wait=_compute_retry_delay, reraise=True)
    def _request_page(self, path: str, params: _Params, headers: _Headers) -> dict[str, Any]:
        try:
            response = self.http.get(path, params=params, headers=headers)
            # Amounts stay strings, so that money never passes through a float.
            body = json.loads(response.content, parse_float=str) if response.is_success else {}
        except (httpx2.HTTPError, ValueError) as error:
            raise _TransientError(type(error).__name__) from None
        match body:
            case {"data": list(rows)} if all(isinstance(row, dict) for row in rows):
                return dict(body)
        status = response.status_code
        if not response.is_success and status not in (408, 429) and status < 500:
            raise RequestRejectedError(self.provider, path, status)
        problem = "an invalid response body" if response.is_success else f"status {status}"
        raise _TransientError(problem, response.headers.get("retry-after", ""))


class AdminSource(BaseSettings, case_sensitive=True, hide_input_in_errors=True):
    """The provider-specific parts of a pull. Each subclass names its environment variables."""

    admin_key: SecretStr = SecretStr("")
    account: str = ""
    base_url: str = ""

    def get_key(self) -> str:
        return self.admin_key.get_secret_value().strip()

    @abstractmethod
    def build_headers(self) -> dict[str, str]: ...

    @abstractmethod
    def fetch_reports(self, api: AdminApi, days: DateRange) -> list[AdminReport]: ...

    def pull_reports(self, provider: str, days: DateRange) -> list[AdminReport]:
        """The client does not follow redirects, so the key is sent only to the host in `base_url`."""
        if not (self.get_key().isascii() and self.get_key().isprintable()):
            raise UserError(f"{provider.upper()}_ADMIN_KEY must contain only printable ASCII characters.")
        with httpx2.Client(base_url=self.base_url, headers=self.build_headers(), timeout=60) as http:
            return self.fetch_reports(AdminApi(provider, http), days)
