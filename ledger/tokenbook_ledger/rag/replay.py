"""Replays a call site's calls through a simulated prefix cache, in the original block order and reordered."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf

from tokenbook_ledger.rag.samples import ProfiledCall
from tokenbook_ledger.rag.sizes import fit_block_sizes

_STATIC_KINDS = "sft"
# Retrieved text also recurs by coincidence, so it counts as stable only if nearly every call has it.
_MIN_STATIC_BLOCK_SHARE, _MIN_RETRIEVED_BLOCK_SHARE = 0.6, 0.9


@dataclass(slots=True)
class PrefixReuse:
    """Sizes are in tokens, before the provider's minimum is applied."""

    prefix_tokens: list[int]
    """Cumulative block sizes, starting with 0."""
    prefix_ages_seconds: list[float]
    """The time since each prefix was last sent. Ends before the first prefix that was never sent."""
    unexpired_tokens: int
    """The longest prefix that an earlier call sent within the cache lifetime."""
    stable_block_count: int
    """The number of leading blocks that are stable or history."""
    first_changing_kind: str | None
    stable_tokens: int
    """The size of all stable blocks, at any position."""
    history_tokens: int
    reordered_read_tokens: int
    """The cache read within the stable blocks and the history, if they came first."""
    reordered_total_read_tokens: int
    """`reordered_read_tokens`, plus any following blocks that also repeat."""
    repeated_history_tokens: int
    """The longest prefix of the history that was also a prefix of an earlier call's history."""
    later_reused_tokens: int = 0
    """The longest prefix that a later call sent within the cache lifetime."""

    @property
    def stable_prefix_tokens(self) -> int:
        return self.prefix_tokens[self.stable_block_count]

    @property
    def repeated_tokens(self) -> int:
        """The unexpired prefix, without chunks that repeated by coincidence."""
        return min(self.unexpired_tokens, self.stable_prefix_tokens)


def replay_calls(calls: Sequence[ProfiledCall], lifetime_seconds: float, step_tokens: int | None) -> list[PrefixReuse]:
    """`step_tokens` is set only for a cache that needs no breakpoint, whose reads are thus predictable."""
    frequent_blocks = _FrequentBlocks(calls)
    keys_by_call = [_hash_prefixes(call.hashes) for call in calls]
    ages_by_call = list(_iter_prefix_ages(calls, keys_by_call))
    hit_counts = [sum(age <= lifetime_seconds for age in ages) if step_tokens else 0 for ages in ages_by_call]
    sizes_by_call = fit_block_sizes(calls, hit_counts, step_tokens or 1)
    reordered_sent_at: dict[int, float] = {}
    block_sent_at: dict[str, float] = {}
    last_call_by_history: dict[int, ProfiledCall] = {}
    reuses = []
    for call, keys, ages, sizes in zip(calls, keys_by_call, ages_by_call, sizes_by_call, strict=True):
        kinds, hashes, now = call.profile.kinds, call.hashes, call.epoch_seconds
        history_indexes = [index for index, kind in enumerate(kinds) if kind == "h"]
        history_keys = _hash_prefixes(hashes[index] for index in history_indexes)
        earlier_turns = [last_call_by_history[key] for key in history_keys if key in last_call_by_history]
        stable_indexes = frequent_blocks.find_stable_indexes(call, earlier_turns[-1] if earlier_turns else None)
        sent_at = {index: block_sent_at.get(hashes[index], -inf) for index in stable_indexes}
        sent_at |= {index: turn.epoch_seconds for index, turn in zip(history_indexes, earlier_turns, strict=False)}
        cached_indexes = {index for index, timestamp in sent_at.items() if now - timestamp <= lifetime_seconds}
        changing_indexes = [index for index, kind in enumerate(kinds) if kind != "h" and index not in stable_indexes]
        stable_block_count = min(changing_indexes, default=len(kinds))
        new_order = [*sorted(stable_indexes), *history_indexes, *changing_indexes]
        is_ordered = stable_block_count == len(stable_indexes) + len(history_indexes)
        reordered_keys = keys if is_ordered else _hash_prefixes(hashes[index] for index in new_order)
        hit_count = sum(now - reordered_sent_at.get(key, -inf) <= lifetime_seconds for key in reordered_keys)
        reuse = PrefixReuse(
            prefix_tokens=[0, *accumulate(sizes)],
            prefix_ages_seconds=ages,
            unexpired_tokens=sum(sizes[: sum(age <= lifetime_seconds for age in ages)]),
            stable_block_count=stable_block_count,
            first_changing_kind=kinds[stable_block_count] if changing_indexes else None,
            stable_tokens=sum(sizes[index] for index in stable_indexes),
            history_tokens=sum(sizes[index] for index in history_indexes),
            reordered_read_tokens=sum(sizes[index] for index in cached_indexes),
            reordered_total_read_tokens=sum(sizes[index] for index in cached_indexes.union(new_order[:hit_count])),
            repeated_history_tokens=sum(sizes[index] for index in history_indexes[: len(earlier_turns)]),
        )
        reuses.append(reuse)
        reordered_sent_at.update(dict.fromkeys(reordered_keys, now))
        block_sent_at.update(dict.fromkeys(hashes, now))
        last_call_by_history.update(dict.fromkeys(history_keys, call))

    next_sent_at: dict[int, float] = {}
    for call, keys, reuse in zip(calls[::-1], keys_by_call[::-1], reuses[::-1], strict=True):
        reused_block_count = sum(next_sent_at.get(key, inf) - call.epoch_seconds <= lifetime_seconds for key in keys)
        reuse.later_reused_tokens = reuse.prefix_tokens[reused_block_count]
        next_sent_at.update(dict.fromkeys(keys, call.epoch_seconds))
    return reuses


def _iter_prefix_ages(calls: Sequence[ProfiledCall], keys_by_call: Sequence[list[int]]) -> Iterator[list[float]]:
    sent_at: dict[int, float] = {}
    for call, keys in zip(calls, keys_by_call, strict=True):
        yield [call.epoch_seconds - sent_at[key] for key in keys if key in sent_at]
        sent_at.update(dict.fromkeys(keys, call.epoch_seconds))


def _hash_prefixes(block_hashes: Iterable[str]) -> list[int]:
    """Return a cache key for each prefix, shortest first."""
    key = 0
    return [key := hash((key, block_hash)) for block_hash in block_hashes]


class _FrequentBlocks:
    """The blocks that occur in most calls of the call site, or in most calls of one tenant."""

    def __init__(self, calls: Sequence[ProfiledCall]) -> None:
        calls_by_tenant = defaultdict(list)
        for call in calls:
            calls_by_tenant[call.tenant].append(call)
        self._retrieved_hashes = _find_frequent_hashes(calls, _MIN_RETRIEVED_BLOCK_SHARE)
        self._site_hashes = _find_frequent_hashes(calls)
        self._tenant_hashes = {tenant: _find_frequent_hashes(group) for tenant, group in calls_by_tenant.items()}

    def find_stable_indexes(self, call: ProfiledCall, previous_turn: ProfiledCall | None) -> set[int]:
        """A system or tool block is also stable if `previous_turn` had it at the same index, even if it is rare."""
        tenant_hashes, previous_hashes = self._tenant_hashes[call.tenant], previous_turn.hashes if previous_turn else []
        return {
            index
            for index, (kind, block) in enumerate(zip(call.profile.kinds, call.hashes, strict=True))
            if (
                block in self._site_hashes or block in tenant_hashes or previous_hashes[index : index + 1] == [block]
                if kind in _STATIC_KINDS
                else kind != "h" and block in self._retrieved_hashes
            )
        }


def _find_frequent_hashes(calls: Sequence[ProfiledCall], min_share: float = _MIN_STATIC_BLOCK_SHARE) -> set[str]:
    counts = Counter(block for call in calls for block in set(call.hashes))
    return {block for block, count in counts.items() if count >= max(min_share * len(calls), 2)}
