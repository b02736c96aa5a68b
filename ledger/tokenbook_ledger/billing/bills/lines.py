"""The normalized lines that every bill format is parsed into."""

from datetime import date, datetime
from decimal import Decimal
from typing import Literal, NamedTuple

from tokenbook_ledger.periods import DAY, HOUR, to_utc_midnight

ZERO = Decimal(0)

ALL_ACCOUNTS = ""
NO_ACCOUNT = "(none)"
CLOUD_PROVIDERS = ("aws", "azure", "google")

COST_FEED = "cost"
"""The feed of a bill with dollar amounts. The other feeds have only token counts."""
TOKENS_FEED, COMPLETIONS_FEED, EMBEDDINGS_FEED = "tokens", "completions", "embeddings"

INPUT, CACHE_READ, CACHE_WRITE, OUTPUT = TOKEN_CLASSES = ("input", "cache_read", "cache_write", "output")
"""The classes are disjoint. An empty class means all usage of a model."""
WEB_SEARCH, FILE_SEARCH, CODE_EXECUTION = "web_search", "file_search", "code_execution"
MAPS_SEARCH, GUARDRAILS, AGENT_RUNTIME = "maps_search", "guardrails", "agent_runtime"
TOOL_CLASSES = (WEB_SEARCH, FILE_SEARCH, CODE_EXECUTION, MAPS_SEARCH, GUARDRAILS, AGENT_RUNTIME)
FEE = "fee"
"""A charge that no call causes, such as storage or reserved capacity."""
OWN_KEY_MODEL = "(own key)"
"""The model of a negative fee. It deducts a gateway's usage on the user's own key, which another provider bills."""
USAGE = "usage"

type Charge = Literal["usage", "credit", "tax"]

# How long after the end of a day the provider may still add charges to it. The default is one day.
_FINALIZATION_DELAYS = frozendict(
    {"anthropic-aws": 2 * DAY}, openrouter=HOUR, aws=2 * DAY, google=2 * DAY, azure=3 * DAY
)


class BillDayKey(NamedTuple):
    """With a kind of charge, the unit that an import supersedes."""

    provider: str
    account: str
    feed: str
    day: date


class BillLine(NamedTuple):
    provider: str
    day: date
    hour: int
    """0 if the bill has daily rows."""
    feed: str = COST_FEED
    account: str = ALL_ACCOUNTS
    charge: Charge = "usage"
    model: str = ""
    token_class: str = ""
    tier: str = ""
    project: str = ""
    key: str = ""
    """The name or id of an API key, never its secret."""
    cost_usd: Decimal = ZERO
    rounding_usd: Decimal = ZERO
    """The maximum error in `cost_usd` from the bill's rounding."""
    tokens: int | None = None
    requests: int | None = None
    currency: str = "USD"
    original_cost: Decimal | None = None
    """The amount in `currency`, if `cost_usd` was converted from it."""
    is_correction: bool = False
    """Whether the row is for a period before its file's own. It adds to its day, and replaces nothing."""
    billing_month: date | None = None
    """For a correction, the first day of the month whose bill has it."""

    @property
    def day_key(self) -> BillDayKey:
        return BillDayKey(self.provider, self.account, self.feed, self.day)

    @property
    def kind(self) -> str:
        """An import supersedes only lines of the same kind. The view `bill_lines` computes the same value."""
        if self.is_correction:
            return f"correction {self.billing_month:%Y-%m}"
        return FEE if self.charge == USAGE and self.token_class == FEE else self.charge

    @property
    def amount(self) -> Decimal:
        """The cost in dollars for the cost feed, and the token count for any other feed."""
        return self.cost_usd if self.feed == COST_FEED else Decimal(self.tokens or 0)


def is_month_boundary(day: date) -> bool:
    """Return whether `day` is the first or last of its month, the dates that a monthly total can have."""
    return 1 in (day.day, (day + DAY).day)


def is_provisional(day_key: BillDayKey, fetched_at: datetime) -> bool:
    return fetched_at < to_utc_midnight(day_key.day + DAY) + _FINALIZATION_DELAYS.get(day_key.provider, DAY)


def is_embedding(model: str) -> bool:
    return "embed" in model.lower()


def get_feeds(model: str) -> set[str]:
    """Return the feeds that include the calls of `model`."""
    return {COST_FEED, TOKENS_FEED, EMBEDDINGS_FEED if is_embedding(model) else COMPLETIONS_FEED}
