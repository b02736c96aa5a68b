"""The request and the response of `POST /v1/budgets/state`. An amount in `_nanousd` is an integer in 10^-9 dollars."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from tokenbook_ledger.results import ExactDecimal, ResultModel, Timestamp
from tokenbook_schemas.budget_protocol import MAX_NANOUSD, MAX_RATES_PER_REQUEST, MAX_SCOPES_PER_REQUEST
from tokenbook_schemas.event import Label, Name
from tokenbook_schemas.rules import BudgetPeriod

type Amount = Annotated[int, Field(ge=0, le=MAX_NANOUSD)]
type Identifier = Annotated[int, Field(ge=0, le=2**53)]


class _RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class BudgetClaim(_RequestModel):
    """One process's running totals in one scope. A claim without amounts only reads the scope's budget."""

    scope: tuple[Name | None, Name | None, Name | None]
    """The tenant, feature and user id. It selects the budgets that set exactly the keys that are not null."""
    lease_id: Identifier = 0
    used_nanousd: Amount = 0
    """An upper bound of the cost of the finished calls."""
    acknowledged_nanousd: Amount = 0
    """The part of `used_nanousd` whose events are in Kafka."""
    held_nanousd: Amount = 0
    """The total that the process may reach before it reads the response."""
    requested_nanousd: Amount = 0
    """What the process expects to spend in the next seconds."""
    reserve_nanousd: Amount = 0
    """What it would hold for occasional calls. 0 asks for no grant at all."""


class RateKey(_RequestModel):
    provider: Label = ""
    model: Label = ""
    requested_model: Label = ""
    service_tier: Label = ""
    speed: Label = ""
    region: Label = ""
    account: Label = ""
    price_context: Label = ""
    input_tokens: Identifier = 0


class BudgetStateRequest(_RequestModel):
    claims: Annotated[list[BudgetClaim], Field(max_length=MAX_SCOPES_PER_REQUEST)] = []
    rate_keys: Annotated[list[RateKey], Field(max_length=MAX_RATES_PER_REQUEST)] = []
    sequence: Identifier = 0
    """Increases with each request of a process."""
    time: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The process's clock, in seconds since the epoch. It dates the process's events, so it selects the period."""
    is_final: bool = False
    """The process is exiting."""
    filter_salt: Label | None = None
    """That of the filter that the process has."""


class ScopeBudget(ResultModel):
    name: str
    period: BudgetPeriod
    limit_usd: ExactDecimal
    spent_usd: ExactDecimal
    spent_is_partial: bool
    resets_at: Timestamp


class BudgetGrant(ResultModel):
    is_permitted: bool = True
    """False for a scope outside the tenant that the token is restricted to. The other fields then say nothing."""
    budget: ScopeBudget | None = None
    """The scope's budget with the least remaining."""
    granted_nanousd: int = 0
    """A call may start while `used_nanousd` is below this total."""
    idle_grant_nanousd: int = 0
    """How much of the grant the process may keep while it is not spending."""
    outage_nanousd: int = 0
    """What it may spend beyond the grant while the console is unreachable."""
    unpriced_call_nanousd: int = 0


class BudgetStateResponse(ResultModel):
    grants: list[BudgetGrant]
    """One for each of `claims`."""
    rates: list[dict[str, float]]
    """For each of `rate_keys`, an upper bound of each unit's rate, in 10^-9 dollars."""
    scope_fields: list[tuple[str, ...]]
    """Each combination of keys that a budget sets."""
    filter_salt: str | None
    """Identifies the Bloom filter of the scopes that are near a limit. Null if there is no current filter."""
    filter_bits: str | None
    """Null if the request has the same `filter_salt`."""
    clock_skew_seconds: int
    """How far `time` is ahead of the ledger's clock."""
    data_through: Timestamp | None
