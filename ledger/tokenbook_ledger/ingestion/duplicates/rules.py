"""The conditions under which two records are the same call. docs/deduplication.md describes them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

from tokenbook_ledger.ingestion.duplicates.matching import Match, Rule, link_duplicates
from tokenbook_ledger.ingestion.duplicates.records import PARENT_RULE, Record, Traits
from tokenbook_ledger.providers import is_known_provider
from tokenbook_schemas.limits import VIA_GATEWAY

CLOCK_SKEW_US = 30_000_000  # between two hosts that recorded the same unique id
LOG_DELAY_US = 2_000_000  # between the end of a response at the gateway and the client's log event
UNIQUE_ID = "id"

_REPEATED_ID = "repeated_id"
_TIME_TOLERANCE_US = 250_000  # for calls that no unique id identifies
_MIN_UNIQUE_ID_LENGTH = 16  # shorter ids repeat: Ollama has only 1,000 distinct ids
_ID_REUSE_GAP_US = 300_000_000


class _Id(NamedTuple):
    kind: str
    value: str
    use_index: int


def link_events(records: Sequence[Record]) -> None:
    """Link each caller's event to its proxy's."""
    events = [record for record in records if not (record.traits.is_span or record.traits.is_job or record.part)]
    link_duplicates(events, _EventIdRule(events))


def link_spans(records: Sequence[Record]) -> None:
    """Link each span or log event to another record of its call, by the strongest evidence first."""
    calls = [record for record in records if not record.part]
    _link_nested_spans(calls)
    for rule in (_SpanIdRule(calls), _TokenCountRule(), _CodexLogRule()):
        link_duplicates(calls, rule)


class _IdRule(Rule):
    """The key of an id is the id itself. If a sender has recorded it for two calls, keys add the token counts."""

    names = (UNIQUE_ID, _REPEATED_ID)

    def __init__(self, records: Sequence[Record]) -> None:
        self._ids = _collect_ids(records)
        self._repeated_ids: set[_Id] = set()
        self._unnamed_proxies: set[Record] = set()
        """The later events of the pairs in which a service and its proxy appear as one sender."""
        uses = defaultdict(list)
        for record, ids in self._ids.items():
            for call_id in ids:
                uses[record.traits.sender, call_id].append(record)
        pairs = []
        for (_, call_id), group in uses.items():
            if len(group) == 2 and _can_be_caller_and_proxy(*group):
                pairs.append((call_id, group[1]))
            elif len(group) > 1:
                self._repeated_ids.add(call_id)
        self._unnamed_proxies.update(proxy for call_id, proxy in pairs if self._is_unique(call_id))

    def get_source(self, record: Record) -> Hashable:
        return record.traits.sender, record in self._unnamed_proxies

    def list_original_keys(self, record: Record) -> list[Hashable]:
        return self._list_keys(record, self._ids[record])

    def _list_keys(self, record: Record, ids: list[_Id]) -> list[Hashable]:
        keys: list[Hashable] = [(call_id, None) for call_id in ids if call_id not in self._repeated_ids]
        if repeated_ids := [call_id for call_id in ids if call_id in self._repeated_ids]:
            if record.traits.is_complete:
                keys += product(repeated_ids, _list_count_pairs(record))
            keys += ((call_id, None) for call_id in repeated_ids)
        return keys

    def _is_unique(self, call_id: _Id) -> bool:
        return len(call_id.value) >= _MIN_UNIQUE_ID_LENGTH and call_id not in self._repeated_ids

    def _has_equal_counts(self, duplicate: Record, original: Record, key: Any) -> bool:
        """Whether the records agree on the counts that both have. For a repeated id, only `key` can show that."""
        call_id, counts = key
        if call_id in self._repeated_ids:
            return counts is not None or not (duplicate.traits.is_complete and original.traits.is_complete)
        is_same_input = _has_same_input(duplicate, original) or not original.input_tokens
        return is_same_input and _has_same_output(duplicate, original)


class _EventIdRule(_IdRule):
    def __init__(self, records: Sequence[Record]) -> None:
        super().__init__(records)
        counts = Counter(
            (record.traits.sender, key)
            for record, ids in self._ids.items()
            for key in product(self._repeated_ids.intersection(ids), _list_count_pairs(record))
        )
        self.is_ordered = bool(self._repeated_ids)
        self._repeated_keys = {key for (_, key), count in counts.items() if count > 1}

    def list_duplicate_keys(self, record: Record) -> list[Hashable]:
        ids = [call_id for call_id in self._ids[record] if call_id.kind != "proxy"]
        proxy_ids = [call_id._replace(kind="proxy") for call_id in ids if call_id.kind == "request"]
        return self._list_keys(record, [*proxy_ids, *ids])

    def compare_records(self, duplicate: Record, original: Record, key: Any) -> Match | None:
        caller, proxy = duplicate.traits, original.traits
        call_id, counts = key
        kind = call_id.kind
        if caller.is_rejected != proxy.is_rejected or _are_different_calls(duplicate, original, kind):
            return None
        is_same_sender = original.tier == duplicate.tier and (caller.service, caller.via) == (proxy.service, proxy.via)
        if is_same_sender and (caller.via or caller.provider != proxy.provider or not self._is_unique(call_id)):
            return None  # one service that calls two servers, or one server twice
        # Without this evidence of a proxy, the observers may be two services that call one server.
        has_proxy = caller.via != proxy.via or (original.tier > duplicate.tier and caller.service != proxy.service)
        has_equal_counts = kind == "proxy" or self._has_equal_counts(duplicate, original, key)
        if self._is_unique(call_id):
            is_translated = original.tier > duplicate.tier and _has_same_input_or_output(duplicate, original)
            is_skew_allowed = original.tier > duplicate.tier or not (caller.has_latency and proxy.has_latency)
            match = Match(UNIQUE_ID, CLOCK_SKEW_US if is_skew_allowed else _TIME_TOLERANCE_US)
            return match if has_equal_counts or is_translated else None
        if has_proxy:
            is_safe = proxy.is_complete or not caller.is_complete  # the caller's usage must not be lost
        else:
            is_safe = caller.is_complete and proxy.is_complete and not (counts and key in self._repeated_keys)
        return Match(_REPEATED_ID, _TIME_TOLERANCE_US) if has_equal_counts and is_safe else None


class _SpanIdRule(_IdRule):
    def list_duplicate_keys(self, record: Record) -> list[Hashable]:
        return self.list_original_keys(record) if record.traits.is_span else []

    def compare_records(self, duplicate: Record, original: Record, key: Any) -> Match | None:
        call_id, _ = key
        if call_id.kind == "request" and _has_same_id_format(duplicate.traits, original.traits):
            return None
        if self._is_unique(call_id):
            return Match(UNIQUE_ID, CLOCK_SKEW_US) if _has_same_input_or_output(duplicate, original) else None
        is_similar = _has_same_model(duplicate.traits, original.traits) and self._has_equal_counts(
            duplicate, original, key
        )
        return Match(_REPEATED_ID, _TIME_TOLERANCE_US) if is_similar else None


class _TokenCountRule(Rule):
    """A key is a trace or service, an input count and an output count. None stands for any count."""

    names = ("token_counts",)

    def get_source(self, record: Record) -> Hashable:
        return record.traits.is_span, record.traits.scope

    def list_duplicate_keys(self, record: Record) -> list[Hashable]:
        if not record.traits.is_span:
            return []
        inputs = sorted(record.input_counts) if record.input_tokens else [None]
        outputs = [*sorted(record.output_counts), "incomplete"] if record.traits.is_complete else [None]
        return list(product(_list_contexts(record), inputs, outputs))

    def list_original_keys(self, record: Record) -> list[Hashable]:
        outputs = record.output_counts if record.traits.is_complete else ["incomplete"]
        return list(product(_list_contexts(record), [*record.input_counts, None], [*outputs, None]))

    def compare_records(self, duplicate: Record, original: Record, key: Any) -> Match | None:
        span, other = duplicate.traits, original.traits
        (context, _), input_tokens, _ = key
        if other.is_refused:
            is_related = span.is_rejected and not span.has_tokens
        elif other.is_span:
            is_related = context == "trace" and other.is_sdk_scope > span.is_sdk_scope
        else:
            is_related = context == "trace" or input_tokens is not None or other.is_failed
        is_match = is_related and _has_same_model(span, other) and not _has_same_id_format(span, other)
        return Match(self.names[0], _TIME_TOLERANCE_US) if is_match else None


class _CodexLogRule(Rule):
    """Codex logs a response when it ends, without an id or a trace. Its exact counts identify it at a proxy."""

    names = ("log_counts",)

    def list_duplicate_keys(self, record: Record) -> list[Hashable]:
        return self._list_keys(record) if record.traits.is_codex_log else []

    def list_original_keys(self, record: Record) -> list[Hashable]:
        return self._list_keys(record) if record.traits.via and not record.traits.is_span else []

    def compare_records(self, duplicate: Record, original: Record, key: Hashable) -> Match | None:
        return Match(self.names[0], LOG_DELAY_US) if _has_same_model(duplicate.traits, original.traits) else None

    def get_position(self, original: Record) -> tuple[int, int, str]:
        return original.stop_us, original.ts_us, original.event_id

    def _list_keys(self, record: Record) -> list[Hashable]:
        has_counts = record.traits.is_complete and record.input_tokens
        return [(record.input_tokens, record.non_read_input_tokens, record.output_tokens)] if has_counts else []


def _link_nested_spans(records: Sequence[Record]) -> None:
    """A parent repeats its children's usage. It counts only instead of a similar child of lower rank."""
    spans = [record for record in records if record.traits.is_span]
    children = defaultdict(list)
    for span in spans:
        children[span.trace_id, span.parent_span_id].append(span)
    for parent in spans:
        for child in children.pop((parent.trace_id, parent.span_id), ()):
            duplicate, original = (parent, child) if child.rank > parent.rank else (child, parent)
            is_open = not (duplicate.original or duplicate.link_event_id) and child is not parent
            is_same_call = _has_same_model(duplicate.traits, original.traits) and not _has_different_id(child, parent)
            if is_open and is_same_call and (duplicate is parent or _is_similar(child, parent)):
                duplicate.set_original(original, PARENT_RULE)


def _is_similar(span: Record, other: Record) -> bool:
    is_during_span = span.ts_us - _TIME_TOLERANCE_US <= other.ts_us <= span.stop_us + _TIME_TOLERANCE_US
    return is_during_span and _has_same_input(span, other) and _has_same_output(span, other)


def _has_different_id(first: Record, second: Record) -> bool:
    return _has_same_id_format(first.traits, second.traits) and first.response_id != second.response_id


def _can_be_caller_and_proxy(first: Record, second: Record) -> bool:
    """Whether two records of one sender, in `ts` order, overlap and agree on the counts that both have."""
    if first.traits.observer == second.traits.observer or first.traits.via:
        return False
    has_latencies = first.traits.has_latency and second.traits.has_latency
    overlaps = second.ts_us <= first.stop_us + (0 if has_latencies else CLOCK_SKEW_US)
    return overlaps and (_has_same_input(first, second) or not second.input_tokens) and _has_same_output(first, second)


def _collect_ids(records: Sequence[Record]) -> dict[Record, list[_Id]]:
    """Number the uses of each value, so that a value that recurs after `_ID_REUSE_GAP_US` is another id."""
    ids: dict[Record, list[_Id]] = {}
    uses: dict[str, tuple[int, int]] = {}
    for record in sorted(records, key=attrgetter("ts_us")):
        ids[record] = []
        for kind, value in _iter_id_values(record):
            use_index, stop_us = uses.get(value, (0, record.stop_us))
            use_index += record.ts_us > stop_us + _ID_REUSE_GAP_US
            uses[value] = use_index, max(stop_us, record.stop_us)
            ids[record].append(_Id(kind, value, use_index))
    return ids


def _iter_id_values(record: Record) -> Iterator[tuple[str, str]]:
    if record.traits.is_refused:  # a retry that was sent may have the same id
        return
    response_id, request_id = record.response_id, record.request_id
    if record.proxy_request_id:
        yield "proxy", record.proxy_request_id
    if response_id and request_id:
        yield f"response to {request_id}", response_id
    if response_id:
        yield "response", response_id
    if request_id:
        yield "request", request_id


def _list_contexts(record: Record) -> list[tuple[str, str]]:
    return [context for context in (("trace", record.trace_id), ("service", record.service)) if context[1]]


def _list_count_pairs(record: Record) -> list[tuple[int, int]]:
    return sorted(product(record.input_counts, record.output_counts), reverse=True)


def _are_different_calls(duplicate: Record, original: Record, id_kind: str) -> bool:
    """Equal values of both ids match under their combined key, so the key of one id implies that the other differs."""
    caller, proxy = duplicate.traits, original.traits
    has_response_ids = caller.has_response_id and proxy.has_response_id
    is_other_provider = caller.provider != proxy.provider and all(
        map(is_known_provider, (caller.provider, proxy.provider))
    )
    if id_kind == "response":
        return is_other_provider or (proxy.via == VIA_GATEWAY and caller.has_request_id and proxy.has_request_id)
    # LiteLLM forwards the request id, but may translate the call to another API and replace its response id.
    has_new_id = has_response_ids and not _has_same_id_format(caller, proxy)
    if id_kind != "request" or (proxy.via != VIA_GATEWAY and (original.tier > duplicate.tier or has_new_id)):
        return False
    is_other_operation = bool(caller.operation and proxy.operation) and caller.operation != proxy.operation
    return is_other_provider or is_other_operation or has_response_ids


def _has_same_id_format(first: Traits, second: Traits) -> bool:
    """A framework may generate its own response ids, so only ids of the same format distinguish two calls."""
    return first.id_format != "" and first.id_format == second.id_format


def _has_same_model(span: Traits, other: Traits) -> bool:
    names, other_names = ([name for name in (side.model, side.requested_model) if name] for side in (span, other))
    return not names or any(a.endswith(b) or b.endswith(a) for a, b in product(names, other_names))


def _has_same_input(duplicate: Record, original: Record) -> bool:
    return not duplicate.input_tokens or not duplicate.input_counts.isdisjoint(original.input_counts)


def _has_same_output(duplicate: Record, original: Record) -> bool:
    are_complete = duplicate.traits.is_complete and original.traits.is_complete
    return not are_complete or not duplicate.output_counts.isdisjoint(original.output_counts)


def _has_same_input_or_output(duplicate: Record, original: Record) -> bool:
    """Two outputs of 0, as embeddings have, are no evidence."""
    has_output = duplicate.output_tokens or not (duplicate.traits.is_complete and original.traits.is_complete)
    return _has_same_input(duplicate, original) or bool(has_output and _has_same_output(duplicate, original))
