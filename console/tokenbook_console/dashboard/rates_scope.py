"""The period, the providers and the return link that the rates pages pass to each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Query, Request

from tokenbook_console.dashboard.forms import BackUrl
from tokenbook_console.dashboard.selection import Selection, build_link, build_selection
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_schemas.event import Label


@dataclass(frozen=True)
class RatesScope:
    selection: Selection
    back_url: str | None

    @property
    def period(self) -> Period:
        return self.selection.query.period

    @property
    def providers(self) -> list[str]:
        return list(self.selection.query.filters.get("provider", ()))

    @property
    def return_url(self) -> str:
        return self.back_url or self.build_url("/rates")

    def build_url(self, path: str, changes: Mapping[str, object] = frozendict()) -> str:
        return build_link(path, self.selection.params | {"back": self.back_url, **changes})


async def _parse_scope(
    request: Request, provider: Annotated[list[Label] | None, Query()] = None, back: BackUrl = None
) -> RatesScope:
    if request.url.path != "/rates":  # The pages that change prices cannot show a corrected period.
        Period.parse(*map(request.query_params.get, ("from", "to", "since")))
    return RatesScope(build_selection(request, UsageQuery(filters={"provider": provider} if provider else {})), back)


RequestedScope = Annotated[RatesScope, Depends(_parse_scope)]
