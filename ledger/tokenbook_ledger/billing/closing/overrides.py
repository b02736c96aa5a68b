"""Parses the amounts that a user copies from an invoice."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.providers import normalize_provider_name

_DOLLAR_PATTERN = re.compile(r"US\$|USD|\$", re.IGNORECASE)
_NEGATIVE_PATTERN = re.compile(r"[-\u2212\u2013](.+)|\((.+)\)|(.+)-")
# A single point before three digits, as in 1.234, matches no branch: it may be an amount with fractions of a cent.
_MAGNITUDE_PATTERN = re.compile(
    r"""(?P<dollars>[0-9]{0,12}
        | [1-9][0-9]{0,2} (?P<separator>[,.'\u2019\s]) [0-9]{3} (?:(?P=separator)[0-9]{3}){0,2} (?!(?<=\.[0-9]{3})$))
    (?: (?!(?P=separator)) [.,] (?P<cents>[0-9]{1,2}) )?""",
    re.VERBOSE,
)


class InvalidAmount(UserError):
    """The invoice total of `provider` contradicts its credits and tax."""

    def __init__(self, message: str, provider: str) -> None:
        super().__init__(message)
        self.provider = provider


@dataclass(frozen=True)
class InvoiceOverrides:
    """Amounts from the invoice, each as `openai=1234.56`, or without the name if the month has one provider."""

    invoice: list[str] = field(default_factory=list)
    """After credits, with tax."""
    credits: list[str] = field(default_factory=list)
    tax: list[str] = field(default_factory=list)


def parse_amount(text: str) -> Decimal:
    """Parse dollars and cents, such as `$1,234.56`, `1.234,56`, `1 234,56 USD` or `(250.00)`."""
    unsigned = _DOLLAR_PATTERN.sub("", text, count=1).strip()
    if negative := _NEGATIVE_PATTERN.fullmatch(unsigned):
        unsigned = "".join(negative.groups("")).strip()
    if not unsigned or not (match := _MAGNITUDE_PATTERN.fullmatch(unsigned)):
        raise UserError(f"{text[:40]!r} is not an amount in US dollars and cents. Write 1234.56.")
    magnitude = Decimal(f"0{re.sub('[^0-9]', '', match['dollars'])}.{match['cents'] or 0}")
    return -magnitude if negative else magnitude


def parse_provider_amounts(terms: Sequence[str], providers: Sequence[str]) -> dict[str, Decimal]:
    """Parse one field of `InvoiceOverrides`. The amounts of a repeated provider are summed."""
    amounts: dict[str, Decimal] = defaultdict(Decimal)
    for term in terms:
        name, _, amount_text = (part.strip() for part in term.rpartition("="))
        amount = parse_amount(amount_text)
        provider = name if name in providers else normalize_provider_name(name)
        if not name and len(providers) == 1:
            provider = providers[0]
        if provider not in providers:
            names = ", ".join(providers) or "none"
            raise UserError(f"Name the provider, as in PROVIDER={amount_text}. This month has: {names}.")
        amounts[provider] += amount
    return dict(amounts)
