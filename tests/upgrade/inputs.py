"""The synthetic events and files that are the old release's input.

March 2026 is complete, re-priced in part, billed and closed. April has every cause of a partial total. All
timestamps are in the past, so no result depends on the current date.
"""

from uuid import UUID

MODELS = (("openai", "gpt-4o"), ("anthropic", "claude-sonnet-4-5"), ("openai", "gpt-4o-mini"))
TENANTS = ("acme", "globex")

RATE_CARD = """\
name = "Contract"

[[rate]]
provider = "openai"
model = "gpt-4o"
input_mtok = 2.00
cache_read_mtok = 1.00
output_mtok = 8.00

[[discount]]
provider = "anthropic"
percent = 17.5
"""

BILL = """\
date,provider,model,cost
2026-03-02,openai,gpt-4o,1.25
2026-03-03,openai,gpt-4o,0.75
2026-03-04,openai,gpt-4o-mini,0.10
"""

# The rule has no window, so its alert stays active for as long as the dead letter is open.
RULES = """\
[[rule]]
name = "dead-letters"
measure = "dead_letters"
above = 0

[[budget]]
name = "acme-monthly"
tenant = "acme"
period = "month"
limit_usd = 500
"""


def make_event_id(index):
    return str(UUID(int=index, version=4))


def make_call(index, day):
    """Return the fields that are available when call number `index` starts on `day`."""
    provider, model = MODELS[index % len(MODELS)]
    return {
        "event_id": make_event_id(index),
        "ts": f"{day}T{10 + index % 2}:{index % 60:02}:00Z",
        "provider": provider,
        "model": model,
        "tenant": TENANTS[index // 2 % 2],
        "feature": "search",
        "user_id": f"user-{index % 5}",
        "trace_id": f"trace-{index // 4}",
        "tags": {"plan": "pro" if index % 5 else "free", "agent": "planner"},
    }


def make_event(index, day):
    return make_call(index, day) | {
        "status": "ok",
        "billed_input_tokens": 100_003 + 1_009 * index,
        "billed_cache_read_tokens": 1_024 * (index % 4),
        "billed_output_tokens": 2_001 + 37 * index,
    }


STORED_EVENTS = [
    *(make_event(index, f"2026-03-{2 + index // 12:02}") for index in range(36)),
    make_event(40, "2026-04-01"),
    make_event(41, "2026-04-01") | {"model": "unlisted-model"},
    make_call(42, "2026-04-01") | {"status": "cancelled"},
]
INVALID_RECORD = make_event(43, "2026-04-01") | {"billed_input_tokens": -1}

# Each list starts with a copy of an earlier event, which must count once. The March events arrive after the close.
UNREAD_EVENTS = [STORED_EVENTS[0], *(make_event(index, "2026-03-04") for index in range(100, 112))]
JOURNAL_EVENTS = [
    UNREAD_EVENTS[-1],
    *(make_event(index, "2026-03-02") for index in range(200, 206)),
    make_call(206, "2026-04-02"),
]
