"""Anthropic's analytics API, with a fallback to the older reports if it rejects the organization or the period."""

from itertools import batched

from pydantic import Field, SecretStr

from tokenbook_ledger.billing.bills.formats.anthropic import API_COST, TOKENS
from tokenbook_ledger.billing.bills.pulls.admin_api import AdminApi, AdminReport, AdminSource, RequestRejectedError
from tokenbook_ledger.periods import DateRange

_MAX_REQUEST_DAYS = 31
_BETA_HEADERS = frozendict({"anthropic-beta": "analytics-usage-cost-2026-08-24"})
_GROUP_BY = ("model", "workspace_id", "api_key_id", "service_tier")
# Grouping by `token_type` without `cost_type` would omit all non-token costs.
_ANALYTICS_REPORTS = ((API_COST, "cost", (*_GROUP_BY, "cost_type", "token_type")), (TOKENS, "usage", _GROUP_BY))
_LEGACY_REPORTS = (
    (API_COST, "cost_report", ("workspace_id", "description")),
    (TOKENS, "usage_report/messages", _GROUP_BY),
)


class AnthropicSource(AdminSource):
    admin_key: SecretStr = Field(default=SecretStr(""), validation_alias="ANTHROPIC_ADMIN_KEY")
    account: str = Field(default="", validation_alias="TOKENBOOK_ANTHROPIC_ACCOUNT")
    base_url: str = Field(default="https://api.anthropic.com", validation_alias="TOKENBOOK_ANTHROPIC_ADMIN_URL")

    def build_headers(self) -> dict[str, str]:
        return {"x-api-key": self.get_key(), "anthropic-version": "2023-06-01"}

    def fetch_reports(self, api: AdminApi, days: DateRange) -> list[AdminReport]:
        try:
            return _fetch_analytics_reports(api, days)
        except RequestRejectedError as error:
            if error.status not in (400, 403, 404):
                raise
        params = _build_range_params(days) | {"bucket_width": "1d", "limit": 31}
        return [
            api.fetch_report(layout, f"/v1/organizations/{path}", params | {"group_by[]": group_by})
            for layout, path, group_by in _LEGACY_REPORTS
        ]


def _fetch_analytics_reports(api: AdminApi, days: DateRange) -> list[AdminReport]:
    chunks = [DateRange.from_days(chunk) for chunk in batched(days, _MAX_REQUEST_DAYS, strict=False)]
    reports = []
    for layout, name, group_by in _ANALYTICS_REPORTS:
        path = f"/v1/organizations/analytics/{name}"
        params = {"time_bucket_width": "1d", "limit": 1000, "order_by": "time", "group_by[]": group_by}
        parts = [api.fetch_report(layout, path, params | _build_range_params(chunk), _BETA_HEADERS) for chunk in chunks]
        reports.append(AdminReport(layout, [row for part in parts for row in part.rows], parts[-1].refreshed_at))
    return reports


def _build_range_params(days: DateRange) -> dict[str, str]:
    return {"starting_at": f"{days.start}T00:00:00Z", "ending_at": f"{days.end}T00:00:00Z"}
