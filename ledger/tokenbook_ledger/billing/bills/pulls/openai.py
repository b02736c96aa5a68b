"""OpenAI's Costs and Usage APIs."""

from pydantic import Field, SecretStr

from tokenbook_ledger.billing.bills.formats.openai import COMPLETIONS, COST, EMBEDDINGS
from tokenbook_ledger.billing.bills.pulls.admin_api import AdminApi, AdminReport, AdminSource
from tokenbook_ledger.periods import DateRange, to_utc_midnight

_OWNER_FIELDS = ("project_id", "api_key_id")
_REPORTS = (
    (COST, "costs", 180, ("line_item", *_OWNER_FIELDS)),
    (COMPLETIONS, "usage/completions", 31, ("model", "batch", "service_tier", *_OWNER_FIELDS)),
    (EMBEDDINGS, "usage/embeddings", 31, ("model", *_OWNER_FIELDS)),
)


class OpenAiSource(AdminSource):
    admin_key: SecretStr = Field(default=SecretStr(""), validation_alias="OPENAI_ADMIN_KEY")
    account: str = Field(default="", validation_alias="TOKENBOOK_OPENAI_ACCOUNT")
    base_url: str = Field(default="https://api.openai.com/v1", validation_alias="TOKENBOOK_OPENAI_ADMIN_URL")

    def build_headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.get_key()}"}

    def fetch_reports(self, api: AdminApi, days: DateRange) -> list[AdminReport]:
        start, end = (int(to_utc_midnight(day).timestamp()) for day in (days.start, days.end))
        params = {"start_time": start, "end_time": end, "bucket_width": "1d"}
        return [
            api.fetch_report(layout, f"/organization/{path}", params | {"limit": limit, "group_by[]": group_by})
            for layout, path, limit, group_by in _REPORTS
        ]
