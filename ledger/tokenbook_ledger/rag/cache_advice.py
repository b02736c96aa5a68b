"""Finds the causes of prompt cache misses and of unread cache writes."""

from collections import Counter
from decimal import Decimal
from statistics import median

from tokenbook_ledger.rag import results
from tokenbook_ledger.rag.call_site_analysis import CallSiteAnalysis, Finding
from tokenbook_ledger.rag.replay import PrefixReuse
from tokenbook_ledger.rag.samples import ProfiledCall
from tokenbook_ledger.rag.settings import CachePolicy
from tokenbook_ledger.rag.sizes import SIZE_TOLERANCE

_CHANGING_BLOCK_LABELS = frozendict(
    c=("chunks", "the retrieved chunks"),
    q=("question", "the question"),
    s=("system", "the changing part of the system prompt"),
    f=("tools", "the changing tools"),
    t=("tools", "the changing tools"),
)
_MAX_GAP_SECONDS = 86_400
_MIN_UNREAD_SHARE = 0.8
_MAX_PADDING_FACTOR = 4


def check_cache(analysis: CallSiteAnalysis, policy: CachePolicy) -> list[Finding | None]:
    checks = _CacheChecks(analysis, policy)
    prefix_finding = checks.check_block_order() or checks.check_missing_breakpoint()
    return [prefix_finding, checks.check_short_prefix(), checks.check_expiry(), checks.check_unread_writes()]


def _require_saving(finding: Finding) -> Finding | None:
    return finding if finding.saving_per_call is None or finding.saving_per_call > 0 else None


class _CacheChecks:
    def __init__(self, analysis: CallSiteAnalysis, policy: CachePolicy) -> None:
        self._analysis, self._policy = analysis, policy
        # A sliding-window history never gets a cache hit, so the simulations do not write it to the cache.
        margin = analysis.compute_mean(lambda _, reuse: reuse.repeated_history_tokens - reuse.history_tokens / 4)
        self._is_history_reused = margin > 0

    def check_block_order(self) -> Finding | None:
        analysis, policy, round_to_readable = self._analysis, self._policy, self._policy.compute_readable_tokens

        def simulate_reordering(call: ProfiledCall, reuse: PrefixReuse) -> ProfiledCall:
            cached = reuse.reordered_read_tokens if policy.needs_breakpoint else reuse.reordered_total_read_tokens
            return self._simulate_caching(call, reuse, cached, is_reordered=True)

        def count_lost_tokens(call: ProfiledCall, reuse: PrefixReuse) -> int:
            is_improved = round_to_readable(reuse.reordered_read_tokens) > round_to_readable(reuse.unexpired_tokens)
            return max(simulate_reordering(call, reuse).read - call.read, 0) if is_improved else 0

        lost_tokens_by_kind: Counter[str] = Counter()
        for call, reuse in analysis.replayed_calls:
            if reuse.first_changing_kind:
                lost_tokens_by_kind[reuse.first_changing_kind] += count_lost_tokens(call, reuse)
        if not lost_tokens_by_kind or not analysis.is_significant(tokens := analysis.compute_mean(count_lost_tokens)):
            return None
        name, description = _CHANGING_BLOCK_LABELS[lost_tokens_by_kind.most_common(1)[0][0]]
        offset = round(analysis.compute_mean(lambda _, reuse: reuse.stable_prefix_tokens))
        hint = ", preceded by a cache breakpoint" if policy.needs_breakpoint else ""
        advice = f"Reorder the prompt: put the stable instructions and the history first, then {description}{hint}."
        reason = (
            f"The prefix changes after {offset:,} tokens, at {description}. Beyond that offset,"
            f" {tokens:,.0f} tokens per call repeat earlier input and could be read from the cache."
        )
        evidence = results.ReorderEvidence(
            changing=name, stable_prefix_tokens=offset, cacheable_tokens_per_call=round(tokens)
        )
        saving = analysis.estimate_saving(simulate_reordering)
        return _require_saving(Finding("reorder", advice, reason, evidence, saving))

    def check_missing_breakpoint(self) -> Finding | None:
        def simulate_breakpoints(call: ProfiledCall, reuse: PrefixReuse) -> ProfiledCall:
            return self._simulate_caching(call, reuse, reuse.repeated_tokens)

        tokens = self._analysis.compute_mean(lambda call, reuse: simulate_breakpoints(call, reuse).read - call.read)
        if not self._policy.needs_breakpoint or not self._analysis.is_significant(tokens):
            return None
        share = self._analysis.compute_mean(lambda call, _: call.profile.has_breakpoint)
        advice = "Add a cache breakpoint after the stable instructions, and another after the history."
        reason = f"{tokens:,.0f} repeated tokens per call miss the cache; {share:.0%} of the calls have a breakpoint."
        evidence = results.MissingBreakpointEvidence(
            cacheable_tokens_per_call=round(tokens), share_with_breakpoint=round(share, 3)
        )
        saving = self._analysis.estimate_saving(simulate_breakpoints)
        return _require_saving(Finding("missing_breakpoint", advice, reason, evidence, saving))

    def check_short_prefix(self) -> Finding | None:
        analysis, minimum = self._analysis, self._policy.minimum_tokens
        sizes = [
            reuse.stable_tokens
            for call, reuse in analysis.replayed_calls
            if 0 < reuse.stable_tokens < minimum and reuse.reordered_read_tokens < minimum and not call.read
        ]
        if len(sizes) < len(analysis.calls) / 2 or not analysis.is_significant(prefix_tokens := round(median(sizes))):
            return None

        def simulate_padding(call: ProfiledCall, reuse: PrefixReuse) -> ProfiledCall:
            padding, is_cached = minimum - prefix_tokens, reuse.repeated_tokens >= prefix_tokens / 2
            read = call.read + padding if call.read else minimum * is_cached
            write = call.write or minimum * (self._policy.needs_breakpoint and not read)
            return call._replace(input=max(call.input + padding, read + write), read=read, write=write)

        saving = analysis.estimate_saving(simulate_padding)
        if (saving is None or saving > 0) and prefix_tokens * _MAX_PADDING_FACTOR >= minimum:
            advice = f"Extend the stable prefix to {minimum:,} tokens, for instance with examples, to enable caching."
        elif any(call.profile.has_breakpoint for call in analysis.calls):
            advice = "The cache breakpoint has no effect, and the prefix is too short to extend cost-effectively."
            saving = Decimal(0)
        else:
            return None
        reason = f"The stable prefix has about {prefix_tokens:,} tokens, below this model's minimum of {minimum:,}."
        evidence = results.ShortPrefixEvidence(
            stable_prefix_tokens=prefix_tokens, minimum_tokens=minimum, calls_under_minimum=len(sizes)
        )
        return Finding("short_prefix", advice, reason, evidence, saving)

    def check_expiry(self) -> Finding | None:
        if (long_minutes := self._policy.long_lifetime_minutes) and not self._analysis.uses_long_lifetime:
            advice = f"Request the {long_minutes:g}-minute cache lifetime."
            if finding := self._check_expiry_within(long_minutes * 60, advice, force_long_lifetime=True):
                return finding
        advice = "Send calls that share a prefix at shorter intervals, or request a longer cache lifetime if available."
        return self._check_expiry_within(_MAX_GAP_SECONDS, advice, force_long_lifetime=False)

    def _check_expiry_within(self, max_age_seconds: float, advice: str, *, force_long_lifetime: bool) -> Finding | None:
        analysis, round_to_readable = self._analysis, self._policy.compute_readable_tokens

        def count_retained_tokens(reuse: PrefixReuse) -> int:
            block_count = sum(age <= max_age_seconds for age in reuse.prefix_ages_seconds)
            return min(reuse.prefix_tokens[block_count], reuse.stable_prefix_tokens)

        def count_expired_tokens(call: ProfiledCall, reuse: PrefixReuse) -> int:
            unexpired_tokens = max(round_to_readable(reuse.unexpired_tokens), call.read)
            return max(round_to_readable(count_retained_tokens(reuse)) - unexpired_tokens, 0)

        def simulate_retention(call: ProfiledCall, reuse: PrefixReuse) -> ProfiledCall:
            return self._simulate_caching(call, reuse, count_retained_tokens(reuse))

        if not analysis.is_significant(tokens := analysis.compute_mean(count_expired_tokens)):
            return None
        gaps_seconds = [
            max(age for age in reuse.prefix_ages_seconds[: reuse.stable_block_count] if age <= max_age_seconds)
            for call, reuse in analysis.replayed_calls
            if count_expired_tokens(call, reuse)
        ]
        gap_minutes = median(gaps_seconds) / 60
        reason = (
            f"{len(gaps_seconds):,} of {len(analysis.calls):,} calls repeated a prefix after its cache lifetime of"
            f" {analysis.lifetime_minutes:g} minutes. The median interval was {gap_minutes:,.0f} minutes."
        )
        evidence = results.ExpiredCacheEvidence(
            late_calls=len(gaps_seconds),
            median_gap_minutes=round(gap_minutes, 1),
            lifetime_minutes=analysis.lifetime_minutes,
            cacheable_tokens_per_call=round(tokens),
        )
        saving = analysis.estimate_saving(simulate_retention, force_long_lifetime=force_long_lifetime)
        return _require_saving(Finding("expired_cache", advice, reason, evidence, saving))

    def check_unread_writes(self) -> Finding | None:
        def count_unread_tokens(call: ProfiledCall, reuse: PrefixReuse) -> int:
            return min(max(call.read + call.write - reuse.later_reused_tokens, 0), call.write)

        written = self._analysis.compute_mean(lambda call, _: call.write)
        unread_in_sample = self._analysis.compute_mean(count_unread_tokens)
        # A read with no sampled write before it shows that calls outside the sample share cache entries with it.
        unexplained_reads = self._analysis.compute_mean(lambda call, reuse: max(call.read - reuse.unexpired_tokens, 0))
        unread = unread_in_sample - unexplained_reads
        if not self._analysis.is_significant(unread) or unread < _MIN_UNREAD_SHARE * written:
            return None

        def simulate_fewer_writes(call: ProfiledCall, reuse: PrefixReuse) -> ProfiledCall:
            return call._replace(write=call.write - round(count_unread_tokens(call, reuse) * unread / unread_in_sample))

        share = unread / written
        advice = "Avoid unread cache writes: move the cache breakpoint before the changing content, or remove it."
        reason = f"{written:,.0f} tokens per call are billed at the higher cache write rate; {share:.0%} expire unread."
        evidence = results.UnreadWritesEvidence(written_tokens_per_call=round(written), unread_share=round(share, 3))
        saving = self._analysis.estimate_saving(simulate_fewer_writes)
        return _require_saving(Finding("unread_cache_writes", advice, reason, evidence, saving))

    def _simulate_caching(
        self, call: ProfiledCall, reuse: PrefixReuse, cached_tokens: int, *, is_reordered: bool = False
    ) -> ProfiledCall:
        """Simulate `call` with a cached prefix of `cached_tokens`, and a breakpoint after its reusable blocks."""
        round_to_readable, error = self._policy.compute_readable_tokens, self._compute_size_error(call, reuse)
        min_read, breakpoint_offset = call.read, reuse.stable_prefix_tokens
        if is_reordered:
            # Chunks that repeated by coincidence lose their cache read when they move.
            min_read = min(call.read, round_to_readable(reuse.stable_prefix_tokens - error))
            breakpoint_offset = reuse.stable_tokens + reuse.history_tokens * self._is_history_reused
        elif not self._is_history_reused:
            breakpoint_offset = min(breakpoint_offset, reuse.stable_tokens)
        read = min(max(round_to_readable(cached_tokens - error), min_read), call.input)
        if self._policy.needs_breakpoint:
            write = round_to_readable(breakpoint_offset - error) - read
        else:
            write = call.write - (read - call.read) if call.write else 0
        return call._replace(read=read, write=min(max(write, 0), call.input - read))

    def _compute_size_error(self, call: ProfiledCall, reuse: PrefixReuse) -> int:
        """Return the estimated prefix size minus the reported cache read, or 0 if they are beyond `SIZE_TOLERANCE`."""
        expected = min(reuse.unexpired_tokens, reuse.repeated_tokens, key=lambda size: abs(size - call.read))
        error = expected - min(max(expected, call.read), call.read + self._policy.step_tokens - 1)
        return error if abs(error) <= SIZE_TOLERANCE * call.read else 0
