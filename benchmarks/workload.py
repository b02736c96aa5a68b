"""A seeded stream of realistic usage events, about 500 bytes each."""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

START_TIME = datetime(2026, 12, 1, tzinfo=UTC)
TENANT_COUNT = 10_000

_CHAT_MODELS_BY_PROVIDER = {
    "openai": "gpt-5.4-mini gpt-5.2 gpt-4.1-mini gpt-4o-mini gpt-5.4 gpt-5-mini gpt-4.1 gpt-4o gpt-5 gpt-5.1 gpt-5.5 "
    "gpt-5-nano gpt-5.4-nano gpt-4.1-nano o3 o4-mini",
    "anthropic": "claude-sonnet-5 claude-haiku-4-5 claude-sonnet-4-6 claude-sonnet-4-5 claude-opus-4-6 claude-opus-4-5 "
    "claude-opus-4-1 claude-sonnet-4-0",
    "google": "gemini-2.5-flash gemini-2.5-pro gemini-3-flash-preview gemini-2.5-flash-lite gemini-3-pro-preview "
    "gemini-2.0-flash",
    "aws": "amazon.nova-pro-v1:0 amazon.nova-lite-v1:0 amazon.nova-micro-v1:0",
    "mistral": "mistral-large-2512 mistral-medium-3-5 mistral-small-2603 codestral-2508",
    "deepseek": "deepseek-v4-flash deepseek-v4-pro",
    "groq": "llama-3.3-70b-versatile llama-3.1-8b-instant openai/gpt-oss-120b",
    "x-ai": "grok-4.3 grok-3-mini",
    "cohere": "command-a command-r7b",
}
# (provider, model, weight): a provider's first models, and the first providers, take most of the traffic.
CHAT_MODELS = [
    (provider, model, 1 / (provider_rank * model_rank))
    for provider_rank, (provider, models) in enumerate(_CHAT_MODELS_BY_PROVIDER.items(), 1)
    for model_rank, model in enumerate(models.split(), 1)
]
EMBEDDING_MODELS = [
    ("openai", "text-embedding-3-small"),
    ("openai", "text-embedding-3-large"),
    ("mistral", "mistral-embed"),
    ("cohere", "embed-v4.0"),
]

_FEATURES = ("help-center", "search", "summaries", "copilot", "triage", "contracts", "research", "onboarding")
_TRACE_STEP_SEQUENCES = (
    ("embed", "generate"),
    ("embed", "rerank", "generate"),
    ("generate",),
    ("plan", "generate", "check"),
)
_INVALID_FIELDS = (
    {"billed_input_tokens": -1},
    {"status": "fine"},
    {"ts": "yesterday"},
    {"billed_output_tokens": "many"},
)
_TENANT_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, TENANT_COUNT + 1)))
_MODEL_WEIGHTS = list(itertools.accumulate(weight for *_, weight in CHAT_MODELS))


class Record(NamedTuple):
    key: bytes
    value: bytes


def generate_records(
    count: int,
    *,
    seed: int = 0,
    start: datetime = START_TIME,
    span: timedelta = timedelta(hours=6),
    duplicates: float = 0.0,
    invalid: float = 0.0,
) -> Iterator[Record]:
    """Yield exactly `count` records, with timestamps spread evenly over `span`.

    `duplicates` is the approximate fraction that repeats a recent record, and `invalid` the fraction that is malformed.
    """
    rng = random.Random(seed)
    attributions = _generate_attributions(rng)
    recent_records: deque[Record] = deque(maxlen=5000)
    for index in range(count):
        draw = rng.random()
        if draw < duplicates and recent_records:
            yield rng.choice(recent_records)
            continue
        event = _generate_event(rng, start + span * (index / count), next(attributions))
        record = Record(event["event_id"].encode(), msgspec.json.encode(event))
        if draw < 1 - invalid:
            recent_records.append(record)
            yield record
        elif rng.random() < 0.2:
            yield record._replace(value=record.value[:200])
        else:
            yield record._replace(value=msgspec.json.encode(event | rng.choice(_INVALID_FIELDS)))


class EventPool:
    """Repeats generated events with new ids and times. Generating each one would take CPU from a live benchmark."""

    def __init__(self, event_count: int = 200_000) -> None:
        events = [msgspec.json.decode(record.value) for record in generate_records(event_count)]
        self._events = ((f"{cycle_index:04x}", event) for cycle_index in itertools.count() for event in events)

    def iter_records(self, start: datetime, interval: timedelta) -> Iterator[Record]:
        """Yield records indefinitely. An id keeps its random prefix, so that it compresses like a new one."""
        for index, (suffix, event) in enumerate(self._events):
            event["ts"] = start + interval * index
            for name in ("event_id", "request_id", "trace_id"):
                event[name] = event[name][:-4] + suffix
            yield Record(event["event_id"].encode(), msgspec.json.encode(event))


def populate_topic(servers: str, topic: str, records: Iterable[Record]) -> int:
    """Produce `records`, and return their count once Kafka has acknowledged them all."""
    errors: list[KafkaError] = []
    producer = Producer(
        {
            "bootstrap.servers": servers,
            "enable.idempotence": True,
            "compression.type": "lz4",
            "linger.ms": 50,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: error and errors.append(error),
            "log_level": 0,
        }
    )
    sent_count = 0
    for sent_count, (key, value) in enumerate(records, 1):
        producer.produce(topic, value, key)
        if sent_count % 50_000 == 0:
            producer.flush()
    producer.flush()
    if errors:
        raise KafkaException(errors[0])
    return sent_count


def _generate_attributions(rng: random.Random) -> Iterator[dict[str, Any]]:
    while True:
        [tenant] = rng.choices(range(TENANT_COUNT), cum_weights=_TENANT_WEIGHTS)
        trace = {
            "tenant": f"tenant-{tenant}",
            "feature": _FEATURES[(tenant + rng.getrandbits(2)) % len(_FEATURES)],
            "trace_id": f"{rng.getrandbits(64):016x}",
            "user_id": f"u{tenant}-{rng.getrandbits(5)}",
            "service": "api",
        }
        if tenant % 4 == 0:
            trace["tags"] = {"plan": "pro" if tenant % 8 else "free"}
        for step in rng.choice(_TRACE_STEP_SEQUENCES):
            yield trace | {"step": step}


def _generate_event(rng: random.Random, ts: datetime, attribution: dict[str, Any]) -> dict[str, Any]:
    is_embedding = attribution["step"] == "embed"
    if is_embedding:
        provider, model = rng.choice(EMBEDDING_MODELS)
    else:
        [(provider, model, _)] = rng.choices(CHAT_MODELS, cum_weights=_MODEL_WEIGHTS)
    digits = f"{rng.getrandbits(128):032x}"
    event = {
        "event_id": f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:]}",
        "ts": ts,
        "fixed_ts": True,
        "provider": provider,
        "model": model,
        "status": "ok",
        "request_id": f"req_{rng.getrandbits(96):024x}",
        "operation": "embeddings" if is_embedding else "chat",
        "usage_state": "complete",
        "http_status": 200,
        "latency_ms": round(rng.expovariate(1 / 1500), 1),
        **attribution,
    }
    outcome_draw = rng.random()
    if outcome_draw < 0.02:
        return event | {"status": "error", "usage_state": "missing", "http_status": 429, "error_type": "rate_limit"}
    if is_embedding:
        return event | {"billed_input_tokens": 5 + rng.getrandbits(8)}
    if outcome_draw < 0.5:
        event |= {"streamed": True, "ttft_ms": round(event["latency_ms"] / 5, 1)}
    usage = _generate_usage(rng, provider, model)
    if outcome_draw >= 0.03:
        return event | usage
    event |= {"status": "cancelled", "estimated_output_tokens": 1 + rng.getrandbits(7)}
    if provider == "anthropic":  # its first stream event reports the input tokens
        return event | usage | {"usage_state": "partial", "billed_output_tokens": 1}
    return event | {"usage_state": "missing", "estimated_input_tokens": usage["billed_input_tokens"]}


def _generate_usage(rng: random.Random, provider: str, model: str) -> dict[str, Any]:
    # The tail is long enough that some calls reach the long-context prices.
    input_tokens = min(20 + int(rng.lognormvariate(7.8, 1.4)), 900_000)
    output_tokens = 1 + int(rng.expovariate(1 / 400))
    usage: dict[str, Any] = {"billed_input_tokens": input_tokens, "billed_output_tokens": output_tokens}
    cached_tokens = int(input_tokens * rng.random()) if input_tokens > 1024 else 0
    usage_draw = rng.random()
    usage["billed_cache_read_tokens"] = cached_tokens if usage_draw < 0.5 else 0
    if provider == "anthropic" and usage_draw > 0.75 and cached_tokens:
        usage["billed_cache_write_tokens"] = cached_tokens
        if usage_draw > 0.95:
            usage["billed_units"] = {"cache_write_1h_tokens": cached_tokens}
    elif provider in ("openai", "anthropic") and 0.5 < usage_draw < 0.53:
        usage["billed_units"] = {"web_searches": 1 + rng.getrandbits(2)}
    elif provider == "google" and usage_draw > 0.95:
        usage["billed_units"] = {"input_audio_tokens": input_tokens // 2}
    if model.startswith(("gpt-5", "o3", "o4", "gemini-2.5", "gemini-3")):
        usage["billed_reasoning_tokens"] = int(output_tokens * rng.random())
    if provider == "openai":
        usage["service_tier"] = "flex" if model.startswith("gpt-5") and rng.random() < 0.05 else "default"
    return usage
