"""The lists of the Reconciliation page and of an import's page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from operator import itemgetter
from typing import Self

from fastapi import Request

from tokenbook_console.dashboard.listing import ListPage, MemoryList
from tokenbook_ledger.billing.bills.results import AffectedBill, BillChange, BillEffect
from tokenbook_ledger.billing.reconciliation.results import GapFinding

MAX_OPERATIONS = 50_000


def _get_cause_size(finding: GapFinding) -> tuple[Decimal, int]:
    return abs(finding.usd or Decimal(0)), abs(finding.tokens or 0)


def _map_to_fields(*names: str) -> dict[str, str]:
    return {name: name for name in names}


CAUSES = MemoryList(
    "causes",
    "cause",
    sort_keys={"size": _get_cause_size, **_map_to_fields("cause", "provider", "model")},
    default_sort="-size",
    search_hint="cause, provider or model",
    page_size=20,
    search_fields=[lambda finding: finding.cause.replace("_", " "), "cause", "provider", "account", "model"],
)
ACCOUNTS = MemoryList(
    "accounts",
    "account",
    _map_to_fields("provider", "account", "invoiced_usd", "metered_usd", "gap_usd", "coverage", "within_tolerance"),
    default_sort="provider",
    search_hint="provider or account",
    search_fields=["provider", "account"],
)
BILLS = MemoryList(
    "bills",
    "bill",
    sort_keys={
        **_map_to_fields("file", "provider", "account", "last_day", "invoiced_usd"),
        "credits_and_tax": lambda bill: bill.credits_usd + bill.tax_usd,
    },
    default_sort="-last_day",
    search_hint="file, provider or account",
    page_size=25,
    search_fields=["file", "provider", "account"],
)
OPERATIONS = MemoryList(
    "history",
    "operation",
    sort_keys=_map_to_fields("at", "action", "file", "last_day", "change_usd", "state"),
    default_sort="-at",
    search_hint="file, token, reason or state",
    page_size=15,
    search_fields=["file", "actor", "action", "reason", "state", "bill"],
)
_CHANGES = MemoryList(
    "changes",
    "change",
    _map_to_fields("provider", "account", "first_day", "kind", "before_usd", "after_usd", "change_usd"),
    default_sort="provider",
    search_hint="provider, account or month",
    search_fields=["provider", "account", "month", "kind"],
)
_OTHER_BILLS = MemoryList(
    "imports", "other import", _map_to_fields("file", "usd"), "-usd", "file", 10, search_fields=["file"]
)
_OMITTED_SERVICES = MemoryList(
    "omitted",
    "service",
    sort_keys={"service": itemgetter(0), "usd": itemgetter(1)},
    default_sort="-usd",
    search_hint="service",
    search_fields=[itemgetter(0)],
)


@dataclass(frozen=True)
class EffectPages:
    effect: BillEffect
    changes: ListPage[BillChange]
    other_bills: ListPage[AffectedBill]
    omitted_services: ListPage[tuple[str, Decimal]]

    @classmethod
    def from_request(cls, request: Request, effect: BillEffect, prefix: str) -> Self:
        """`prefix` distinguishes the lists of this effect from those of the page's other effects."""

        def paginate_rows[Row](spec: MemoryList, rows: Sequence[Row]) -> ListPage[Row]:
            return replace(spec, name=f"{prefix}-{spec.name}").paginate_rows(request, rows)

        return cls(
            effect,
            paginate_rows(_CHANGES, effect.changes),
            paginate_rows(_OTHER_BILLS, effect.other_bills),
            paginate_rows(_OMITTED_SERVICES, list(effect.omitted_usd_by_service.items())),
        )
