"""Prices a call site's calls with their billed token counts and with simulated ones."""

from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.frames import MONEY
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.pricer import price_by_card
from tokenbook_ledger.rag.replay import PrefixReuse, replay_calls
from tokenbook_ledger.rag.results import AdviceEvidence, AdviceKind
from tokenbook_ledger.rag.samples import CallSite, ProfiledCall
from tokenbook_ledger.rag.settings import CachePolicy
from tokenbook_ledger.rag.simulation import LONG_CACHE_WRITE_UNIT, SimulatedTokens, replace_token_counts

_MIN_SIGNIFICANT_SHARE, _MIN_SIGNIFICANT_TOKENS = 0.05, 32

type Simulation = Callable[[ProfiledCall, PrefixReuse], ProfiledCall]


class Finding(NamedTuple):
    kind: AdviceKind
    advice: str
    reason: str
    evidence: AdviceEvidence
    saving_per_call: Decimal | None
    """Per answer in advice about k. None if the model has no price."""


class CallSiteAnalysis:
    """Means are weighted by `ProfiledCall.weight` and exclude the warm-up calls. All prices come from `card`."""

    def __init__(self, site: CallSite, policy: CachePolicy | None, card: Card) -> None:
        self._card = card
        self._frame = site.frame[site.warm_up_count :].with_columns(reported_cost_usd=pl.lit(None, MONEY))
        units_by_call = self._frame["billed_units"].to_list()
        self.uses_long_lifetime = any(units.get(LONG_CACHE_WRITE_UNIT) for units in units_by_call)
        self.lifetime_minutes = 0.0
        if policy:
            long_minutes = policy.long_lifetime_minutes if self.uses_long_lifetime else None
            self.lifetime_minutes = long_minutes or policy.lifetime_minutes
        self.calls = site.calls[site.warm_up_count :]
        step_tokens = policy.step_tokens if policy and not policy.needs_breakpoint else None
        reuses = replay_calls(site.calls, self.lifetime_minutes * 60, step_tokens)
        self.replayed_calls = list(zip(self.calls, reuses[site.warm_up_count :], strict=True))
        self._total_weight = sum(call.weight for call in self.calls)
        self._uncached_tokens_per_call = self.compute_mean(lambda call, _: call.input - call.read)
        self.cost_per_call = self._compute_mean_cost(self._frame)

    def compute_mean(self, measure: Callable[[ProfiledCall, PrefixReuse], float]) -> float:
        return sum(call.weight * measure(call, reuse) for call, reuse in self.replayed_calls) / self._total_weight

    def is_significant(self, tokens_per_call: float) -> bool:
        return tokens_per_call >= max(_MIN_SIGNIFICANT_SHARE * self._uncached_tokens_per_call, _MIN_SIGNIFICANT_TOKENS)

    def estimate_saving(self, simulate: Simulation, *, force_long_lifetime: bool = False) -> Decimal | None:
        """Return the mean saving per call, in USD, if each call had the token counts that `simulate` returns."""
        calls = (simulate(call, reuse) for call, reuse in self.replayed_calls)
        tokens = [SimulatedTokens(call.input, call.read, call.write, call.output) for call in calls]
        frame = replace_token_counts(
            self._frame, tokens, uses_long_lifetime=self.uses_long_lifetime, force_long_lifetime=force_long_lifetime
        )
        cost = self._compute_mean_cost(frame)
        return None if cost is None or self.cost_per_call is None else self.cost_per_call - cost

    def _compute_mean_cost(self, frame: pl.DataFrame) -> Decimal | None:
        costs = zip(price_by_card(frame, self._card).billed, self.calls, strict=True)
        weighted_costs = [(cost, Decimal(call.weight)) for cost, call in costs if cost is not None]
        total: Decimal = sum((cost * weight for cost, weight in weighted_costs), Decimal(0))
        return total / sum(weight for _, weight in weighted_costs) if weighted_costs else None
