"""Accounts for each dollar of a file that its bill lines do not have."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from tokenbook_ledger.billing.bills.currencies.conversion import Conversion
from tokenbook_ledger.billing.bills.files.aggregation import Row
from tokenbook_ledger.billing.bills.formats.layout import Layout
from tokenbook_ledger.billing.bills.lines import ZERO, BillLine
from tokenbook_ledger.frames import to_money

UNNAMED_SERVICE = "(no service name)"


@dataclass
class FileTotals:
    """`total_usd` equals the cost of the imported lines plus the omitted amounts."""

    layout: Layout
    total_usd: Decimal = ZERO
    _omitted_usd: dict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))

    def add_row(self, row: Row, lines: Sequence[BillLine], conversion: Conversion) -> None:
        """`lines` are the lines that were parsed from `row`. The amounts of both are in the row's currency."""
        amounts = self.layout.list_row_amounts(row)
        row_amount = sum((to_money(amount / 100 if self.layout.cost_in_cents else amount) for amount in amounts), ZERO)
        omitted_usd = conversion.convert_amount(row_amount - sum((line.cost_usd for line in lines), ZERO))
        self.total_usd += omitted_usd + sum(conversion.convert_amount(line.cost_usd) for line in lines)
        if omitted_usd:
            self._omitted_usd[self.layout.get_service_name(row) or UNNAMED_SERVICE] += omitted_usd

    def add_other_accounts(self, lines: Iterable[BillLine]) -> None:
        """Record parsed `lines` that are not imported because another account was selected."""
        for line in lines:
            self._omitted_usd[f"{line.provider} account {line.account}"] += line.cost_usd

    @property
    def omitted_usd_by_service(self) -> frozendict[str, Decimal]:
        """The nonzero amounts, by descending absolute amount."""
        ranked = sorted(self._omitted_usd.items(), key=lambda item: (-abs(item[1]), item[0]))
        return frozendict({service: usd for service, usd in ranked if usd})
