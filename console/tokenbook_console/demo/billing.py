"""The fake provider's billing. It shares no code with Tokenbook's pricer, so it is an independent check."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal, NamedTuple

# USD per million tokens: input, cache read, 5-minute cache write, 1-hour cache write, output.
RATES = frozendict(
    {
        ("openai", "gpt-5.2"): ("1.75", "0.175", "0", "0", "14"),
        ("openai", "gpt-5.4-mini"): ("0.75", "0.075", "0", "0", "4.50"),
        ("openai", "gpt-4.1-nano"): ("0.10", "0.025", "0", "0", "0.40"),
        ("openai", "text-embedding-3-small"): ("0.02", "0", "0", "0", "0"),
        ("anthropic", "claude-sonnet-5"): ("2", "0.20", "2.50", "4", "10"),
        ("anthropic", "claude-haiku-4-5"): ("1", "0.10", "1.25", "2", "5"),
    }
)


class TokenCounts(NamedTuple):
    """Disjoint token classes, except that `reasoning` is part of `output`."""

    uncached: int = 0
    cache_read: int = 0
    cache_write_5m: int = 0
    cache_write_1h: int = 0
    output: int = 0
    reasoning: int = 0

    @property
    def cache_write(self) -> int:
        return self.cache_write_5m + self.cache_write_1h

    @property
    def input(self) -> int:
        return self.uncached + self.cache_read + self.cache_write


@dataclass(frozen=True)
class LedgerEntry:
    """One HTTP request. A failed request costs nothing; a cancelled one is billed for the tokens generated so far."""

    request_id: str
    time: datetime
    provider: str
    model: str
    tenant: str
    feature: str
    step: str
    status: Literal["ok", "error", "cancelled"]
    http_status: int
    tokens: TokenCounts
    reported_tokens: TokenCounts | None
    """The last usage that the client was sent, if any."""

    @property
    def usage_sent(self) -> bool:
        """Whether the client was sent the full usage."""
        return self.status == "ok" and self.reported_tokens is not None

    @property
    def cost_usd(self) -> Decimal:
        return self._compute_cost(self.tokens)

    @property
    def reported_cost_usd(self) -> Decimal:
        """The part of the cost that the reported usage accounts for."""
        return self._compute_cost(self.reported_tokens or TokenCounts())

    def _compute_cost(self, tokens: TokenCounts) -> Decimal:
        if not any(tokens):
            return Decimal(0)
        counts_and_rates = zip(tokens[:5], RATES[self.provider, self.model], strict=True)
        return sum((count * Decimal(rate) for count, rate in counts_and_rates), Decimal(0)) / 1_000_000
