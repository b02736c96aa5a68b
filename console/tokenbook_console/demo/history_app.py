"""The fictional company of the demo's history: its tenants, features and traffic pattern."""

import math
import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

SERVICE = "assistant-api"
HISTORY_DAYS = 62
SPIKE_TENANT = "northwind"
SPIKE_DAYS = 9


class Feature(NamedTuple):
    """Sizes are in tokens. The features are deliberately inefficient, for `tokenbook rag advice` to detect."""

    name: str
    workflow: str
    provider: str
    model: str
    traffic_share: float
    system_tokens: int
    chunk_tokens: int
    top_k_choices: tuple[int, ...]
    output_tokens: int
    max_turns: int = 1
    tool_count: int = 0
    chunks_first: bool = False
    cached: bool = True


HELP_CENTER = Feature(
    "help-center", "support-answer", "azure", "gpt-5.2", 0.5, 1900, 520, (5, 12), 330, max_turns=3, chunks_first=True
)
_SONNET = ("anthropic", "claude-sonnet-5")
CONTRACT_REVIEW = Feature("contract-review", "review-contract", *_SONNET, 0.2, 14_000, 4200, (12,), 1900, cached=False)
RESEARCH_AGENT = Feature("research-agent", "research", *_SONNET, 0.1, 5200, 2600, (6,), 1500, max_turns=6, tool_count=9)
DOC_SEARCH = Feature("doc-search", "search-answer", "google", "gemini-2.5-flash", 0.2, 2400, 700, (8,), 260)
FEATURES = (HELP_CENTER, CONTRACT_REVIEW, RESEARCH_AGENT, DOC_SEARCH)

TENANT_WEIGHTS = frozendict(
    {"acme": 30, "globex": 17, "initech": 11, "umbrella": 8, "contoso": 6, SPIKE_TENANT: 5, "hooli": 4}
    | {"fabrikam": 3, "vandelay": 2, "tailspin": 1.5, "wingtip": 1, "litware": 0.6, "": 0.8}
)
_WEEKDAY_WEIGHTS = (1, 1.08, 1.1, 1.04, 0.88, 0.36, 0.3)
_SESSIONS_PER_HOUR = 16


class UserSession(NamedTuple):
    start: datetime
    tenant: str
    user_id: str
    feature: Feature
    days_ago: float


def generate_sessions(day: datetime, now: datetime, rng: random.Random) -> Iterator[UserSession]:
    """Traffic peaks in office hours and grows daily. In the last `SPIKE_DAYS`, `SPIKE_TENANT` adds agent sessions."""
    feature_weights = [feature.traffic_share for feature in FEATURES]
    for hour in range(24):
        start = day + timedelta(hours=hour)
        days_ago = (now - start) / timedelta(days=1)
        activity = _WEEKDAY_WEIGHTS[day.weekday()] * (0.25 + 1.9 * math.exp(-(((hour - 14) / 4.5) ** 2)))
        mean_count = _SESSIONS_PER_HOUR * activity * 0.992**days_ago * rng.uniform(0.75, 1.25)
        tenants = rng.choices(list(TENANT_WEIGHTS), list(TENANT_WEIGHTS.values()), k=int(mean_count + rng.random()))
        sessions = [(tenant, rng.choices(FEATURES, feature_weights)[0]) for tenant in tenants]
        if days_ago < SPIKE_DAYS:
            sessions += [(SPIKE_TENANT, RESEARCH_AGENT)] * int(mean_count * 0.13 + rng.random())
        for second, (tenant, feature) in zip(sorted(rng.uniform(0, 3600) for _ in sessions), sessions, strict=True):
            user_id = f"{tenant or 'trial'}-user-{int(rng.expovariate(1 / 8)) + 1}"
            yield UserSession(start + timedelta(seconds=second), tenant, user_id, feature, days_ago)
