"""The ledger's input, in wire and stored formats. All prices are fictional."""

import hashlib
import json
from datetime import UTC, datetime, timedelta
from uuid import UUID

START = datetime(2026, 3, 10, 12, 30, tzinfo=UTC)


def _build_unit(price_key, **dimensions):
    return {"dimensions": {"family": "tokens", **dimensions}, "per": 1_000_000, "price_key": price_key}


def _build_provider(model, **usd_per_million):
    rates = {f"{unit}_tokens": [[-1, usd]] for unit, usd in usd_per_million.items()}
    entry = {"id": model, "match": [["equals", model]], "context_window": 128_000, "minimum_audio_seconds": 0}
    return {"also": [], "borrows": [], "models": [entry | {"prices": [{"rates": rates}], "variants": []}]}


# A `list_prices.document` that replaces the installed one, so that no price or card id depends on genai-prices.
LIST_PRICES = json.dumps(
    {
        "origin": "contract list prices",
        "providers": {
            "openai": _build_provider("gpt-4o", input="2.5", cache_read="1.25", output="10"),
            "anthropic": _build_provider("claude", input="3", cache_read="0.3", cache_write="3.75", output="15"),
        },
        "units": {
            "requests": {"dimensions": {"family": "requests"}, "per": 1000, "price_key": "requests_kcount"},
            "output_reasoning_tokens": _build_unit("output_reasoning_mtok", direction="output", token_type="reasoning"),
            "input_tokens": _build_unit("input_mtok", direction="input"),
            "output_tokens": _build_unit("output_mtok", direction="output"),
            "cache_read_tokens": _build_unit("cache_read_mtok", direction="input", token_type="cache_read"),
            "cache_write_tokens": _build_unit("cache_write_mtok", direction="input", token_type="cache_write"),
        },
    }
)
LIST_PRICES_ID = hashlib.sha256(LIST_PRICES.encode()).hexdigest()[:16]

RATE_CARD = """\
name = "Contracts"

[[rate]]
provider = "openai"
model = "gpt-4o"
from = 2026-01-01
input_mtok = 2.00
cache_read_mtok = 0.50
output_mtok = 8
note = "Order form 14"

[[rate]]
provider = "pinecone"
units.read_units = { usd = 16, per = 1_000_000 }

[[rate]]
provider = "local"
model = "embedder"
input_mtok = 0.02

[[discount]]
provider = "anthropic"
percent = 12.5

[[alias]]
provider = "gateway"
to_provider = "openai"
"""
CHANGED_RATE_CARD = RATE_CARD.replace("output_mtok = 8", "output_mtok = 7.25").replace('note = "Order form 14"', "")

RAG_SETTINGS = """\
[workflows.support]
steps = ["retrieve", "generate"]

[[cache]]
provider = "anthropic"
minimum_tokens = 1024
step_tokens = 1
lifetime_minutes = 5
long_lifetime_minutes = 60.0
needs_breakpoint = true
"""

CHANNEL = """\
[[channel]]
name = "hook"
kind = "webhook"
url_env = "CONTRACT_WEBHOOK_URL"
secret_env = "CONTRACT_WEBHOOK_SECRET"
"""
RULES = f"""{CHANNEL}
[[rule]]
name = "tenant-spend"
description = "Spend of one tenant"
measure = "billed_cost_usd"
window = "1h"
group_by = ["tenant"]
unless = {{ environment = "staging" }}
above = {{ warning = 1.50, critical = 5 }}

[[rule]]
name = "errors"
measure = "error_rate"
window = "1h"
group_by = ["provider", "model"]
where = {{ provider = ["openai"] }}
above = 0.2
min_calls = 3
channels = ["hook"]

[[rule]]
name = "cache-hits"
measure = "cache_hit_rate"
window = "1h"
below = {{ info = 0.5 }}
min_usd = 7

[[rule]]
name = "dead-letters"
measure = "dead_letters"
above = {{ info = 0 }}

[[budget]]
name = "tenant-monthly"
tenant = "*"
period = "month"
limit_usd = 5.50

[[budget]]
name = "search-daily"
feature = "search"
period = "day"
limit_usd = 100
count_estimates = true

[[budget]]
name = "acme-help-daily"
tenant = "acme"
feature = "help"
period = "day"
limit_usd = 6
"""
RULE_ALERT_COUNT = 8
"""Those that `RULES` opens on `build_current_events`, and the built-in alert on offset gaps."""

COST_BILL = """\
date,provider,model,token_class,tokens,cost,charge
2026-03-10,openai,gpt-4o,,,21.40,usage
2026-03-11,openai,gpt-4o,input,2000000,5.00,usage
2026-03-11,openai,gpt-4o,output,100000,1.00,usage
2026-03-11,openai,unmetered-model,,,3.10,usage
2026-03-12,openai,unlisted-model,,,0.75,usage
2026-03-12,openai,,,,2.00,fee
2026-03-12,openai,,,,1.50,credit
2026-03-12,openai,,,,0.90,tax
"""
REVISED_COST_BILL = COST_BILL.replace("21.40", "22.45")
TOKEN_BILL = """\
usage_date_utc,model_version,usage_input_tokens_no_cache,usage_input_tokens_cache_read,usage_output_tokens
2026-03-13,claude,190000,0,9000
"""
REVENUE = "tenant,revenue\nacme,100.00\nglobex,3\nhooli,12.50\n"

DEAD_LETTER_PAYLOAD = '{"event_id": "bad"}'


def build_event_id(number):
    return str(UUID(int=number))


def build_event(number, ts=START, input_tokens=1000, output_tokens=100, **fields):
    """A token count of None is omitted."""
    event = {"event_id": build_event_id(number), "ts": ts.isoformat(), "provider": "openai", "model": "gpt-4o"}
    event |= {"status": "ok", "billed_input_tokens": input_tokens, "billed_output_tokens": output_tokens} | fields
    return {name: value for name, value in event.items() if value is not None}


def build_notice(number, kind, ts=START, **fields):
    return {"tokenbook_notice": kind, "event_id": build_event_id(number), "ts": ts.isoformat(), **fields}


def format_json_lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def build_past_records():
    """The events and notices of March 2026."""

    def get_time(**offset):
        return START + timedelta(**offset)

    trace = {"tenant": "acme", "feature": "help", "workflow": "support", "trace_id": "trace-1", "service": "api"}
    generate = trace | {"step": "generate", "call_id": build_event_id(99), "prompt_version": "v7", "tags": {"k": "4"}}
    retrieve = {"provider": "pinecone", "model": "index", "category": "vector_search", "step": "retrieve"}
    embed = {"provider": "local", "model": "embedder", "operation": "embeddings"}
    globex = {"tenant": "globex", "feature": "search", "service": "batch"}
    return [
        build_event(1, START, 20, None, **trace, **embed, step="embed", latency_ms=80),
        build_event(2, get_time(milliseconds=250), None, None, **trace, **retrieve, billed_units={"read_units": 5}),
        build_event(3, get_time(seconds=1), None, None, **generate, status="error", http_status=429, error_type="rate"),
        build_event(
            4,
            get_time(seconds=2, microseconds=123_456),
            3_000_001,
            50_000,
            **generate,
            attempt=2,
            billed_cache_read_tokens=1024,
            billed_reasoning_tokens=40,
            latency_ms=1250,
            ttft_ms=300,
            streamed=True,
            user_id="user-1",
            environment="prod",
            account="main",
            requested_model="gpt-4o",
            request_id="req-1",
            response_id="resp-1",
        ),
        build_event(5, get_time(minutes=5), None, None, **globex, status="cancelled", estimated_input_tokens=500_000),
        build_event(6, get_time(minutes=6), 4_000_000, None, **globex, usage_state="partial", tags={"plan": "free"}),
        build_event(7, get_time(days=1), 2_000_000, 100_000, **globex),
        build_event(8, get_time(days=2), **globex, model="unlisted-model"),
        build_event(9, get_time(minutes=7), 50_000, tenant="=initech é", service_tier="priority"),
        build_event(10, get_time(minutes=8), 7000, service="cron"),
        build_event(11, get_time(minutes=9), provider="router", reported_cost_usd="0.0100", tenant="acme"),
        build_event(
            12, get_time(minutes=10), 900_000, None, **embed, index_version="v2", step="index", trace_id="index"
        ),
        build_event(13, get_time(minutes=11), 1, 0, tenant="acme", workflow="support", trace_id="trace-2"),
        build_notice(20, "outcome", trace_id="trace-1", correct=True),
        build_notice(21, "drop", until=get_time(minutes=1).isoformat(), count=3, reason="journal full"),
        *_build_rag_records(),
    ]


def _build_rag_records():
    """Thirty judged answers for each of two values of k. Each prompt has a changing chunk before its system prompt."""
    for index in range(60):
        k = 12 if index % 2 else 4
        ts, trace_id = START + timedelta(days=3, seconds=10 * index), f"rag-{index}"
        sizes = {"chunk": 100 * k, "system": 2000, "tools": 300, "question": 50}
        hashes = f"{index:010x}{'a' * 10}{'b' * 10}{index + 100:010x}"
        total = sum(sizes.values())
        profile = {"kinds": "csfq", "sizes": [*sizes.values()], "hashes": hashes, "counted": total - 50, "called": []}
        yield build_event(
            100 + index,
            ts,
            total,
            100 + index,
            provider="anthropic",
            model="claude",
            tenant="acme",
            feature="docs",
            workflow="docs",
            step="generate",
            trace_id=trace_id,
            tags={"k": str(k)},
            prompt_profile=json.dumps(profile),
            **{f"estimated_{name}_tokens": size for name, size in sizes.items()},
        )
        yield build_notice(200 + index, "outcome", ts, trace_id=trace_id, correct=index % 10 > 1)


def build_current_events():
    """Budgets, alerts and `/v1/status` read only recent events. Token counts differ so that no ranking has a tie."""
    now = datetime.now(UTC)
    acme = {"tenant": "acme", "feature": "help", "prompt_version": "v8"}
    return [
        build_event(301, now, 3_000_000, **acme),
        build_event(302, now, None, None, **acme, status="error", http_status=500),
        build_event(303, now, 1_000_000, tenant="globex", feature="search"),
        build_event(304, now, tenant="globex", feature="search", model="unlisted-model"),
        build_event(305, now, 500, service="cron"),
        build_notice(306, "probe", now),
    ]


def build_otlp_request(trace_id="4bf92f3577b34da6a3ce929d0e0e4736"):
    attributes = {
        "gen_ai.operation.name": {"stringValue": "chat"},
        "gen_ai.provider.name": {"stringValue": "openai"},
        "gen_ai.request.model": {"stringValue": "gpt-4o"},
        "gen_ai.usage.input_tokens": {"intValue": "1000"},
    }
    start_ns = int(START.timestamp()) * 10**9
    span = {
        "traceId": trace_id,
        "spanId": "00f067aa0ba902b7",
        "name": "chat",
        "startTimeUnixNano": str(start_ns),
        "endTimeUnixNano": str(start_ns + 10**9),
        "attributes": [{"key": key, "value": value} for key, value in attributes.items()],
    }
    return {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
