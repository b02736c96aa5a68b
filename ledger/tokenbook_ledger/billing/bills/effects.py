"""Describes what an import, a removal or a restoration changes. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Literal, NamedTuple

from tokenbook_ledger.billing.bills.claims import Claim, LinesByBill, build_claim_key, select_claimed_lines
from tokenbook_ledger.billing.bills.grouping import group_by_key, sum_by_key
from tokenbook_ledger.billing.bills.lines import COST_FEED, FEE, USAGE, ZERO, BillDayKey, BillLine
from tokenbook_ledger.billing.bills.results import AffectedBill, BillChange, BillEffect, ChangeKind
from tokenbook_ledger.formatting import format_amount, format_count
from tokenbook_ledger.providers import normalize_account

_MIN_REPORTED_DECREASE_USD = Decimal("0.01")


class _ChangeKey(NamedTuple):
    provider: str
    account: str
    month: str
    kind: ChangeKind


@dataclass(frozen=True)
class Transition:
    """The current claims before and after an operation on the import `bill`."""

    bill: str
    before: Sequence[Claim]
    after: Sequence[Claim]
    lines_by_bill: LinesByBill

    @cached_property
    def lost_claims(self) -> list[Claim]:
        return _subtract_claims(self.before, self.after)

    @cached_property
    def gained_claims(self) -> list[Claim]:
        return _subtract_claims(self.after, self.before)

    @cached_property
    def lost_lines(self) -> list[BillLine]:
        return self.select_lines(self.lost_claims)

    @cached_property
    def gained_lines(self) -> list[BillLine]:
        return self.select_lines(self.gained_claims)

    def select_lines(self, claims: Sequence[Claim]) -> list[BillLine]:
        return [line for lines in select_claimed_lines(claims, self.lines_by_bill).values() for line in lines]

    def find_changed_days(self) -> set[BillDayKey]:
        """Return the days whose claims or lines differ in more than their import's id and sequence."""
        before, after = (
            Counter[Claim | BillLine](
                [*(claim._replace(bill="", sequence=0) for claim in claims), *self.select_lines(claims)]
            )
            for claims in (self.lost_claims, self.gained_claims)
        )
        return {item.day_key for item in (before - after) + (after - before)}


def describe_effect(transition: Transition, closed_months: Collection[str]) -> BillEffect:
    affected_months = sorted(_find_changed_months(transition).intersection(closed_months))
    notes = [
        f"{month} is closed. Its statement keeps its amounts, and the difference is listed as an adjustment."
        for month in affected_months
    ]
    return BillEffect(
        changes=_summarize_changes(transition),
        other_bills=_summarize_other_bills(transition),
        closed_months=affected_months,
        notes=notes,
    )


def generate_import_notes(transition: Transition) -> Iterator[str]:
    """Name what an import replaces or keeps that its files do not suggest."""
    own_keys = {build_claim_key(claim)[0] for claim in transition.gained_claims}
    other_claims = [claim for claim in transition.lost_claims if build_claim_key(claim)[0] not in own_keys]
    for provider, account in sorted({(claim.provider, claim.account) for claim in other_claims}):
        yield f"For these days, this import replaces the stored {provider} bill of {account or 'all accounts'}."
    yield from _generate_decrease_notes(transition)

    covered_keys = {build_claim_key(claim)[0] for claim in transition.gained_claims if claim.kind == USAGE}
    kept_claims = [claim for claim in transition.after if claim.bill != transition.bill]
    kept_lines = transition.select_lines([claim for claim in kept_claims if build_claim_key(claim)[0] in covered_keys])
    for (provider, kind), lines in sorted(
        group_by_key(kept_lines, lambda line: (line.provider, _get_kind(line))).items()
    ):
        if kind in (USAGE, "tokens"):
            days = ", ".join(sorted({str(line.day) for line in lines}))
            yield f"The hours of {days} that the files do not cover are from the stored bill."
        else:
            yield f"Earlier imports keep {format_amount(_sum_cost(lines))} of {provider} {kind} rows on these days."


def _generate_decrease_notes(transition: Transition) -> Iterator[str]:
    """A bill rarely decreases, so a lower import may be filtered or for another account."""
    own_keys = {build_claim_key(claim)[0] for claim in transition.gained_claims}
    decreases = sum_by_key(
        (build_claim_key(line)[0], sign * line.cost_usd)
        for sign, lines in ((1, transition.lost_lines), (-1, transition.gained_lines))
        for line in lines
        if _get_kind(line) == USAGE
    )
    lowered_keys = [key for key, usd in decreases.items() if usd >= _MIN_REPORTED_DECREASE_USD and key in own_keys]
    replaced_keys = {build_claim_key(claim)[0] for claim in transition.lost_claims}
    for provider, keys in sorted(
        group_by_key(replaced_keys.intersection(lowered_keys), lambda key: key.provider).items()
    ):
        days, usd = {key.day for key in keys}, sum((decreases[key] for key in keys), ZERO)
        yield (
            f"This lowers the stored {provider} bill by {format_amount(usd)} on {format_count(len(days), 'day')}"
            f" from {min(days)}. If both files are valid, import them together, or each under its own account."
        )


def _subtract_claims(claims: Sequence[Claim], others: Sequence[Claim]) -> list[Claim]:
    """Return the hours of `claims` that the same import does not have in `others`."""
    other_hours = {(claim.bill, build_claim_key(claim)): claim.hours for claim in others}
    return [
        claim._replace(hours=hours)
        for claim in claims
        if (hours := claim.hours & ~other_hours.get((claim.bill, build_claim_key(claim)), 0))
    ]


def _summarize_changes(transition: Transition) -> list[BillChange]:
    lost, gained = transition.lost_lines, transition.gained_lines
    claims = [*transition.lost_claims, *transition.gained_claims]
    spellings = {(claim.provider, normalize_account(claim.account)): claim.account for claim in claims}
    days = defaultdict[_ChangeKey, set[date]](set)
    items: list[Claim | BillLine] = [*(claim for claim in claims if claim.kind == USAGE), *lost, *gained]
    for item in items:
        days[_build_change_key(item)].add(item.day)
    before, after = (sum_by_key((_build_change_key(line), line.amount) for line in lines) for lines in (lost, gained))
    changes = []
    for key in sorted(days):
        in_usd = key.kind != "tokens"
        changes.append(
            BillChange(
                provider=key.provider,
                account=spellings[key.provider, key.account],
                month=key.month,
                kind=key.kind,
                first_day=min(days[key]),
                last_day=max(days[key]),
                before_usd=before[key] if in_usd else None,
                after_usd=after[key] if in_usd else None,
                change_usd=after[key] - before[key] if in_usd else None,
                before_tokens=None if in_usd else int(before[key]),
                after_tokens=None if in_usd else int(after[key]),
            )
        )
    return changes


def _summarize_other_bills(transition: Transition) -> list[AffectedBill]:
    bills = []
    sides: dict[Literal["superseded", "reinstated"], list[Claim]]
    sides = {"superseded": transition.lost_claims, "reinstated": transition.gained_claims}
    for outcome, side in sides.items():
        for bill, claims in group_by_key(side, lambda claim: claim.bill).items():
            if bill != transition.bill:
                file = ", ".join(sorted({claim.source for claim in claims}))
                day_count, usd = len({claim.day for claim in claims}), _sum_cost(transition.select_lines(claims))
                bills.append(AffectedBill(bill=bill, file=file, outcome=outcome, days=day_count, usd=usd))
    return bills


def _find_changed_months(transition: Transition) -> set[str]:
    """Return the months in which a day's cost changes, or a day gains or loses its bill."""
    differences = sum_by_key(
        (build_claim_key(line), sign * line.cost_usd)
        for sign, lines in ((-1, transition.lost_lines), (1, transition.gained_lines))
        for line in lines
    )
    before, after = (
        {build_claim_key(claim) for claim in claims if (claim.feed, claim.kind) == (COST_FEED, USAGE)}
        for claims in (transition.before, transition.after)
    )
    return {
        f"{day_key.day:%Y-%m}" for day_key, _ in (before ^ after) | {key for key, usd in differences.items() if usd}
    }


def _build_change_key(item: Claim | BillLine) -> _ChangeKey:
    return _ChangeKey(item.provider, normalize_account(item.account), item.day.isoformat()[:7], _get_kind(item))


def _get_kind(item: Claim | BillLine) -> ChangeKind:
    """A claim must be of the kind `usage`. Fees are reported as usage, as in a reconciliation."""
    if item.feed != COST_FEED:
        return "tokens"
    if isinstance(item, Claim) or item.kind in (USAGE, FEE):
        return "usage"
    return "correction" if item.is_correction else item.charge


def _sum_cost(lines: Sequence[BillLine]) -> Decimal:
    return sum((line.cost_usd for line in lines), ZERO)
