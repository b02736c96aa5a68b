"""Finds avoidable input and output tokens."""

from collections import Counter
from math import ceil

from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.rag.call_site_analysis import CallSiteAnalysis, Finding
from tokenbook_ledger.rag.replay import PrefixReuse
from tokenbook_ledger.rag.results import NoOutputCapEvidence, UnboundedHistoryEvidence, UnusedToolsEvidence
from tokenbook_ledger.rag.samples import ProfiledCall

MAX_HISTORY_MESSAGES = 12
MIN_TOOL_OFFERS = 20
_OUTPUT_CAP_QUANTILE = 0.95


def check_sizes(analysis: CallSiteAnalysis) -> list[Finding | None]:
    return [_check_unbounded_history(analysis), _check_unused_tools(analysis), _check_output_cap(analysis)]


def _check_unbounded_history(analysis: CallSiteAnalysis) -> Finding | None:
    """A growing history extends an earlier one. A trimmed history changes at its start, and a fixed one is equal."""

    def count_excess_tokens(call: ProfiledCall, reuse: PrefixReuse) -> int:
        excess_messages = call.profile.history_messages - MAX_HISTORY_MESSAGES
        return reuse.history_tokens * excess_messages // call.profile.history_messages if excess_messages > 0 else 0

    def simulate_trimming(call: ProfiledCall, reuse: PrefixReuse) -> ProfiledCall:
        history_offset = reuse.prefix_tokens[max(call.profile.kinds.find("h"), 0)]
        return _subtract_tokens(call, count_excess_tokens(call, reuse), history_offset)

    long_histories = [pair for pair in analysis.replayed_calls if count_excess_tokens(*pair)]
    long_histories.sort(key=lambda pair: -pair[0].profile.history_messages)
    longest = [reuse for _, reuse in long_histories[: ceil(len(long_histories) / 4)]]
    growing = [turn for turn in longest if turn.history_tokens / 2 < turn.repeated_history_tokens < turn.history_tokens]
    tokens = analysis.compute_mean(count_excess_tokens)
    if len(growing) <= len(longest) / 2 or not analysis.is_significant(tokens):
        return None
    message_count, history_tokens = long_histories[0][0].profile.history_messages, longest[0].history_tokens
    advice = (
        f"Limit the history to its last {MAX_HISTORY_MESSAGES} messages. Summarise or drop older messages in batches,"
        " so that the cached prefix stays valid."
    )
    reason = (
        f"The history grows with every turn and has reached {message_count:,} messages and {history_tokens:,} tokens."
        f" Older messages account for {tokens:,.0f} tokens per call."
    )
    evidence = UnboundedHistoryEvidence(
        longest_messages=message_count, longest_tokens=history_tokens, older_tokens_per_call=round(tokens)
    )
    return Finding("unbounded_history", advice, reason, evidence, analysis.estimate_saving(simulate_trimming))


def _check_unused_tools(analysis: CallSiteAnalysis) -> Finding | None:
    offer_counts: Counter[str] = Counter()
    called_tools: set[str] = set()
    called_positions: set[int] = set()  # the same tool has a different hash in a process with another hash key
    position_by_tool = {}
    for call in analysis.calls:
        if call.profile.called is not None:
            tools = [block for kind, block in zip(call.profile.kinds, call.hashes, strict=True) if kind == "f"]
            offer_counts.update(set(tools))
            called_tools.update(tools[index] for index in call.profile.called if index < len(tools))
            called_positions.update(index + 1 for index in call.profile.called)
            position_by_tool.update({tool: position for position, tool in enumerate(tools, 1)})
    unused = {tool for tool, count in offer_counts.items() if count >= MIN_TOOL_OFFERS} - called_tools
    unused = {tool for tool in unused if position_by_tool[tool] not in called_positions}
    if not unused:
        return None

    def count_unused_tokens(call: ProfiledCall, reuse: PrefixReuse) -> int:
        offsets = reuse.prefix_tokens
        return sum(offsets[index + 1] - offsets[index] for index, block in enumerate(call.hashes) if block in unused)

    tokens, min_offers = analysis.compute_mean(count_unused_tokens), min(offer_counts[tool] for tool in unused)
    positions = sorted({position_by_tool[tool] for tool in unused})
    advice = f"Remove the unused tools. Their positions in the request's tool list: {', '.join(map(str, positions))}."
    reason = (
        f"Never called: {len(unused):,} of {format_count(len(offer_counts), 'tool')}, each sent at least"
        f" {min_offers:,} times. Unused definitions account for {tokens:,.0f} tokens per call."
    )
    evidence = UnusedToolsEvidence(
        unused_tools=len(unused), positions=positions, times_offered=min_offers, tokens_per_call=round(tokens)
    )
    saving = analysis.estimate_saving(lambda call, reuse: _subtract_tokens(call, count_unused_tokens(call, reuse), 0))
    return Finding("unused_tools", advice, reason, evidence, saving)


def _check_output_cap(analysis: CallSiteAnalysis) -> Finding | None:
    share = analysis.compute_mean(lambda call, _: call.profile.output_cap is None)
    sizes = sorted(call.output for call in analysis.calls)
    cap = sizes[ceil(len(sizes) * _OUTPUT_CAP_QUANTILE) - 1]
    if share < 0.5 or not cap:
        return None
    advice = f"Set an output token limit. {_OUTPUT_CAP_QUANTILE:.0%} of the responses had at most {cap:,} tokens."
    reason = f"{share:.0%} of the calls set no output limit, and the longest response had {sizes[-1]:,} tokens."
    evidence = NoOutputCapEvidence(uncapped_share=round(share, 3), suggested_cap=cap, longest_output_tokens=sizes[-1])
    saving = analysis.estimate_saving(lambda call, _: call._replace(output=min(call.output, cap)))
    return Finding("no_output_cap", advice, reason, evidence, saving)


def _subtract_tokens(call: ProfiledCall, token_count: int, offset: int) -> ProfiledCall:
    """Remove `token_count` input tokens at `offset`, each from the class (read, write, uncached) it was billed in."""
    reads = min(max(call.read - offset, 0), token_count)
    writes = min(max(call.read + call.write - offset, 0), token_count) - reads
    return call._replace(input=call.input - token_count, read=call.read - reads, write=call.write - writes)
