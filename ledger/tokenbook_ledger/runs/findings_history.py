"""Detects a conversation that sends its growing history at the uncached rate in every turn."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import pairwise

from tokenbook_ledger.rag.settings import CachePolicy
from tokenbook_ledger.rag.simulation import SimulatedTokens
from tokenbook_ledger.runs.findings_calls import RunCall
from tokenbook_ledger.runs.findings_detection import Detection, group_calls, split_conversations
from tokenbook_ledger.runs.findings_results import UncachedHistoryEvidence

MIN_TURNS = 10
_MIN_GROWTH_FACTOR = 2
_MIN_RESENT_SHARE = 0.5
_MIN_TOKENS_WITHOUT_POLICY = 4096

type PolicyResolver = Callable[[str, str], CachePolicy | None]
"""Takes a provider and a model."""


def get_conversation_key(call: RunCall) -> tuple[str, ...]:
    return call.session_id, call.call_path, call.agent, call.tool, call.provider, call.model


def detect_uncached_history(calls: Sequence[RunCall], resolve_policy: PolicyResolver) -> Iterator[Detection]:
    """The conversations of one agent and model make one detection."""
    sized_calls = (call for call in calls if call.is_generation and call.input)
    for group in group_calls(sized_calls, get_conversation_key).values():
        if not (conversations := list(filter(_is_growing, split_conversations(group)))):
            continue
        policy = resolve_policy(group[0].provider, group[0].model)
        if not (conversations := [turns for turns in conversations if _is_uncached(turns, policy)]):
            continue
        longest = max(conversations, key=len)
        evidence = UncachedHistoryEvidence(
            turns=len(longest),
            first_input_tokens=longest[0].input,
            last_input_tokens=longest[-1].input,
            resent_tokens=sum(_count_resent_tokens(turns, policy) for turns in conversations),
        )
        others = f", in the longest of {len(conversations):,} conversations" if len(conversations) > 1 else ""
        reason = (
            f"The input grew from {evidence.first_input_tokens:,} to {evidence.last_input_tokens:,} tokens over"
            f" {evidence.turns:,} turns{others}. {evidence.resent_tokens:,} tokens were resent and missed the cache."
        )
        if policy is None:
            reason += " To price the saving, add the model's cache rule with `tokenbook rag settings`."
        simulated = [tokens for turns in conversations for tokens in _simulate_caching(turns, policy)] if policy else []
        affected = [call for turns in conversations for call in turns]
        agent, tool = group[0].agent, group[0].tool
        yield Detection("uncached_history", agent, tool, _get_advice(policy), reason, evidence, affected, simulated)


def _get_advice(policy: CachePolicy | None) -> str:
    if policy is None:
        return "Enable prompt caching, or summarize the earlier turns."
    if policy.needs_breakpoint:
        return "Put a cache breakpoint on the last message of each request, and do not change earlier messages."
    return "Keep the start of the prompt identical between turns: no timestamp, reordered tools or edited messages."


def _is_growing(turns: Sequence[RunCall]) -> bool:
    return len(turns) >= MIN_TURNS and turns[-1].input >= _MIN_GROWTH_FACTOR * turns[0].input


def _is_uncached(turns: Sequence[RunCall], policy: CachePolicy | None) -> bool:
    if policy is None and turns[-1].input < _MIN_TOKENS_WITHOUT_POLICY:
        return False
    return _count_resent_tokens(turns, policy) >= _MIN_RESENT_SHARE * sum(call.input for call in turns)


def _count_resent_tokens(turns: Sequence[RunCall], policy: CachePolicy | None) -> int:
    return sum(_compute_cache_read(previous, call, policy) - call.read for previous, call in pairwise(turns))


def _compute_cache_read(previous: RunCall, call: RunCall, policy: CachePolicy | None) -> int:
    """Return the cache read of `call` if the input of `previous` were a cached prefix."""
    if policy is None:
        return max(previous.input, call.read)
    is_unexpired = call.ts - previous.ts <= timedelta(minutes=policy.lifetime_minutes)
    return max(policy.compute_readable_tokens(previous.input) * is_unexpired, call.read)


def _simulate_caching(turns: Sequence[RunCall], policy: CachePolicy) -> Iterator[SimulatedTokens]:
    reads = [turns[0].read, *(_compute_cache_read(previous, call, policy) for previous, call in pairwise(turns))]
    for call, read in zip(turns, reads, strict=True):
        write = policy.compute_readable_tokens(call.input) - read if policy.needs_breakpoint else call.write
        yield SimulatedTokens(call.input, read, max(min(write, call.input - read), 0), call.output)
