"""The demo's RAG requests and injected faults, generated from a seed before any call is made."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Literal, NamedTuple


class Feature(NamedTuple):
    name: str
    api: Literal["chat", "responses", "messages"]
    model: str
    chunk_count: int


class InjectedFault(NamedTuple):
    """A fault in the generation step of an answer."""

    error_statuses: str = ""
    """The comma-separated HTTP statuses of the failing attempts."""
    cancel_after_chunks: int = 0
    """The client cancels the stream after this many text chunks; 0 never cancels."""


@dataclass(frozen=True)
class AnswerSpec:
    trace_id: str
    tenant: str
    user_id: str
    feature: Feature
    prompt_version: str
    system_prompt: str
    chunks: list[str]
    question: str
    streamed: bool
    asynchronous: bool
    fault: InjectedFault


_TENANT_WEIGHTS = frozendict(acme=6, globex=3, initech=2, umbrella=1)
_FEATURES = (
    Feature("help-center", "chat", "gpt-5.4-mini", chunk_count=4),
    Feature("contract-review", "messages", "claude-sonnet-5", chunk_count=8),
    Feature("research", "responses", "gpt-5.2", chunk_count=6),
)
# Every fourth answer gets the next fault. The fault count and the feature count are coprime, so every pair occurs.
_INJECTED_FAULTS = (
    InjectedFault(cancel_after_chunks=3),
    InjectedFault(cancel_after_chunks=2),
    InjectedFault(error_statuses="429"),
    InjectedFault(error_statuses="400"),
    InjectedFault(error_statuses="500,429"),
    InjectedFault(cancel_after_chunks=5),
    InjectedFault(error_statuses="500,500,500"),
)
_WORDS = (
    *("account", "invoice", "refund", "policy", "renewal", "seat", "export", "contract", "notice", "warranty"),
    *("the", "of", "a", "is", "may", "within", "days", "after", "unless", "each", "customer", "plan"),
)


def generate_answer_specs(answer_count: int, seed: int) -> Iterator[AnswerSpec]:
    rng = random.Random(seed)
    faults = cycle(_INJECTED_FAULTS)
    for index in range(answer_count):
        [tenant] = rng.choices(list(_TENANT_WEIGHTS), list(_TENANT_WEIGHTS.values()))
        feature = _FEATURES[index % len(_FEATURES)]
        version = "v7" if index < answer_count * 2 / 3 else "v8"
        fault = next(faults) if index % 4 == 3 else InjectedFault()
        trace_id, user_id = f"ans_{rng.getrandbits(48):012x}", f"{tenant}-user-{rng.randint(1, 5)}"
        pages = rng.sample(range(60), feature.chunk_count)
        yield AnswerSpec(
            trace_id=trace_id,
            tenant=tenant,
            user_id=user_id,
            feature=feature,
            prompt_version=version,
            # The tenant comes first, so that no tenant's cache hits depend on another's timing.
            system_prompt=generate_text(f"{tenant} {feature.name} {version}", word_count=1200),
            chunks=[generate_text(f"{tenant} page {page}", word_count=220) for page in pages],
            question=generate_text(f"question {rng.getrandbits(32)}", word_count=rng.randint(8, 40)),
            streamed=rng.random() < 0.5 or bool(fault.cancel_after_chunks),
            asynchronous=index % 8 >= 4,
            fault=fault,
        )


def generate_text(title: str, *, word_count: int) -> str:
    return f"{title}: {' '.join(random.Random(title).choices(_WORDS, k=word_count))}"
