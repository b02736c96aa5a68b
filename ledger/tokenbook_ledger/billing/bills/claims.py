"""Decides which parts of which imports are current. No I/O.

The view `bill_current_claims` applies the same rules to the stored imports. This module applies them to a preview.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date
from typing import NamedTuple

from tokenbook_ledger.billing.bills.lines import BillDayKey, BillLine
from tokenbook_ledger.providers import normalize_account

ALL_HOURS = 2**24 - 1

type LinesByBill = dict[str, list[BillLine]]
type ClaimKey = tuple[BillDayKey, str]
"""A day with a normalized account, and a kind of charge."""


class Claim(NamedTuple):
    """States that an import covers some hours of one day, for one kind of charge."""

    bill: str
    sequence: int
    """`sequence` and then `bill` order the imports."""
    provider: str
    account: str
    feed: str
    day: date
    kind: str
    """See `BillLine.kind`."""
    hours: int
    """A bit mask. Bit 0 is the hour from midnight."""
    is_hourly: bool
    """False if the lines are daily totals, which can only be superseded whole."""
    provisional: bool
    source: str

    @property
    def day_key(self) -> BillDayKey:
        return BillDayKey(self.provider, self.account, self.feed, self.day)


def build_claim_key(item: Claim | BillLine) -> ClaimKey:
    return BillDayKey(item.provider, normalize_account(item.account), item.feed, item.day), item.kind


def resolve_claims(claims: Iterable[Claim]) -> list[Claim]:
    """Return the claims that are current, each reduced to the hours that no later claim supersedes."""
    later_hours = defaultdict[ClaimKey, int](int)
    account_scopes = defaultdict[tuple[str, str, date, str], set[bool]](set)
    current = []
    for claim in sorted(claims, key=lambda claim: (claim.sequence, claim.bill), reverse=True):
        key = build_claim_key(claim)
        # A claim for all accounts and a claim for one account would count the day twice.
        scopes = account_scopes[claim.provider, claim.feed, claim.day, claim.kind]
        scopes.add(bool(key[0].account))
        hours = claim.hours & ~later_hours[key]
        if hours and len(scopes) == 1 and (claim.is_hourly or not later_hours[key]):
            current.append(claim._replace(hours=hours))
        later_hours[key] |= claim.hours
    return current


def select_claimed_lines(claims: Sequence[Claim], lines_by_bill: LinesByBill) -> LinesByBill:
    """Return the lines in the hours of `claims`, under the claims' spelling of each account."""
    claims_by_key = {(claim.bill, build_claim_key(claim)): claim for claim in claims}
    return {
        bill: [
            line if line.account == claim.account else line._replace(account=claim.account)
            for line in lines_by_bill[bill]
            if (claim := claims_by_key.get((bill, build_claim_key(line)))) and claim.hours >> line.hour & 1
        ]
        for bill in dict.fromkeys(claim.bill for claim in claims)
    }
