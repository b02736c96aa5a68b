"""`limit`: refuses a request whose estimated size or cost is too high."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from tokenbook import estimates, faults
from tokenbook.estimates.preflight import (
    Pricer,
    RequestEstimate,
    RequestSize,
    estimate_cost,
    parse_usd,
    validate_pricer,
)
from tokenbook.refusal import Refused
from tokenbook.scopes import Tags


class LimitExceeded(Refused):
    """`limit` is `input_tokens`, `context_window` or `cost_usd`."""

    def __init__(self, limit: str, estimated: int | Decimal, allowed: int | Decimal, estimate: RequestEstimate) -> None:
        super().__init__(limit, estimated, allowed, estimate)
        self.limit, self.estimated, self.allowed, self.estimate = limit, estimated, allowed, estimate

    def __str__(self) -> str:
        estimated, allowed = (f"{Decimal(number).normalize():,f}" for number in (self.estimated, self.allowed))
        return f"The request was not sent: it is estimated at {estimated}, over its {self.limit} limit of {allowed}."


class Limit(Tags):
    """A `Tags` block, so it propagates like tags into tasks, threads and generators."""

    __slots__ = ("_context_window", "_cost_usd", "_fit_context", "_input_tokens", "_pricer")

    def __init__(
        self,
        *,
        input_tokens: int | None = None,
        cost_usd: Decimal | float | str | None = None,
        fit_context: bool = False,
        context_window: int | None = None,
        pricer: Pricer | None = None,
    ) -> None:
        """Each metered request in the block or decorated function raises `LimitExceeded` if it is over a limit.

        `cost_usd` needs a `pricer`. So does `fit_context`, unless `context_window` gives the number of tokens.
        """
        super().__init__({})
        validate_pricer(pricer)
        for name, tokens in (("input_tokens", input_tokens), ("context_window", context_window)):
            if tokens is not None and not (type(tokens) is int and tokens > 0):
                raise ValueError(f"{name} must be a positive integer, not {tokens!r}")
        if not (input_tokens or context_window or fit_context or cost_usd is not None):
            raise ValueError("limit() needs input_tokens, cost_usd, fit_context or context_window")
        if pricer is None and (cost_usd is not None or (fit_context and not context_window)):
            raise ValueError("cost_usd and fit_context need a pricer, such as tokenbook_console.estimate.Pricer()")
        self._input_tokens, self._context_window, self._pricer = input_tokens, context_window, pricer
        self._fit_context = bool(fit_context or context_window)
        self._cost_usd = None if cost_usd is None else parse_usd("cost_usd", cost_usd)
        estimates.in_use = True

    def check_request(self, size: RequestSize, call_fields: Mapping[str, Any]) -> None:
        estimate = estimate_cost(size, call_fields, self._pricer, self._context_window)
        if self._input_tokens and size.input_tokens > self._input_tokens:
            raise LimitExceeded("input_tokens", size.input_tokens, self._input_tokens, estimate)
        if self._fit_context and size.is_single_prompt:
            if estimate.context_window is None:
                faults.log_warning("context limit", "a call was not checked, as its model's context window is unknown")
            elif not estimate.estimated_to_fit:
                tokens = estimate.estimated_context_tokens
                raise LimitExceeded("context_window", tokens, estimate.context_window, estimate)
        if self._cost_usd is not None:
            if estimate.estimated_cost_usd is None:
                faults.log_warning("cost limit", "a call was not checked against cost_usd, as its model has no price")
            elif estimate.estimated_cost_usd > self._cost_usd:
                raise LimitExceeded("cost_usd", estimate.estimated_cost_usd, self._cost_usd, estimate)


limit = Limit
