"""The properties of a stored row that decide whether it records the same call as another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.ingestion.spans import PARENT_TAG, SCOPE_TAG
from tokenbook_ledger.providers import is_known_provider
from tokenbook_schemas.limits import PROXY_KINDS, PROXY_REQUEST_ID_TAG, STATUS_REFUSED, VIA_TAG

MAX_DURATION_MS = 3_600_000  # a longer call is searched only for this duration
CODEX_PATTERN = "(?i)codex"
PARENT_RULE = "parent"  # the only rule that is not one to one

_SDK_SCOPE_PATTERN = "(?i)openai|anthropic|bedrock|botocore|google|vertex|mistral|cohere|groq|ollama"
_ADDRESS_PATTERN = re.compile(r"[.:]|^localhost$")
_GENERATED_ID_PATTERN = r"^$|[0-9a-f]{8}-[0-9a-f-]{27}$|^resp_[A-Za-z0-9_=+/-]{80}"
_SEPARATOR = "\x1f"


def _get_tag(key: str) -> pl.Expr:
    return pl.col("tags").map.get(key).fill_null("").alias(key)


def _get_count(name: str) -> pl.Expr:
    return pl.col(f"billed_{name}_tokens").fill_null(0)


IS_SPAN = pl.col("from_span") != ""
SCOPE = _get_tag(SCOPE_TAG)
PROXY_REQUEST_ID = _get_tag(PROXY_REQUEST_ID_TAG)
_VIA = pl.when(_get_tag(VIA_TAG).is_in(PROXY_KINDS)).then(_get_tag(VIA_TAG)).otherwise(pl.lit(""))
# If a service and its proxy have one name or none, the only difference is that the proxy does not know the tenant.
EVENT_OBSERVER = pl.concat_str("service", "provider", _VIA, pl.col("tenant") != "", separator=_SEPARATOR)
# Merging changes `service`, so a rewritten row stores its observer.
OBSERVER = (
    pl.when(pl.col("observer") != "")
    .then("observer")
    .when(IS_SPAN)
    .then(pl.concat_str("service", SCOPE, separator=_SEPARATOR))
    .otherwise(EVENT_OBSERVER)
    .alias("observer")
)
IS_CODEX_LOG = IS_SPAN & (pl.col("response_id") == "") & pl.concat_str(SCOPE, "service").str.contains(CODEX_PATTERN)


class Traits(NamedTuple):
    """Properties with few distinct values. A rule is evaluated once for all records that have equal traits."""

    observer: str
    is_span: bool
    scope: str
    is_sdk_scope: bool
    is_codex_log: bool
    via: str
    """The kind of proxy that sent the event. Empty if the tag has another meaning."""
    provider: str
    model: str
    requested_model: str
    operation: str
    is_job: bool
    id_format: str
    """Empty without a response id, or if a framework may have generated it: a UUID, or LiteLLM's encoded id."""
    has_response_id: bool
    has_request_id: bool
    has_latency: bool
    has_tokens: bool
    is_complete: bool
    is_failed: bool
    is_rejected: bool
    """The call failed before a successful response started."""
    is_refused: bool
    """The call was never sent, so no record with usage is its duplicate."""

    @property
    def service(self) -> str:
        """The sender's own service, which the row no longer has if it was merged with its caller's."""
        return self.observer.partition(_SEPARATOR)[0]

    @property
    def sender(self) -> str:
        """The observer without the presence of a tenant, which also varies between the calls of one service."""
        return self.observer if self.is_span else self.observer.rpartition(_SEPARATOR)[0]


type RowKey = tuple[int, str]
"""`ts` in microseconds, and `event_id`."""


@dataclass(slots=True, eq=False)
class Record:
    row_index: int
    traits: Traits
    tier: tuple[int, ...]
    """Higher for a record that is closer to the provider."""
    ts_us: int
    stop_us: int
    event_id: str
    call_id: str
    part: int
    response_id: str
    request_id: str
    proxy_request_id: str
    trace_id: str
    span_id: str
    parent_span_id: str
    service: str
    input_tokens: int
    non_read_input_tokens: int
    uncached_input_tokens: int
    output_tokens: int
    visible_output_tokens: int
    is_superseded: bool
    is_resend: bool
    event_revision: int
    link_ts_us: int
    link_event_id: str
    """With `link_ts_us`, the key of the row that superseded this one. Empty if none is stored."""
    match_rule: str
    original: Record | None = None
    """The record that supersedes this one."""
    duplicates: list[Record] = field(default_factory=list)

    @property
    def key(self) -> RowKey:
        return self.ts_us, self.event_id

    @property
    def position(self) -> tuple[int, int, str]:
        """An enclosed record sorts after the one that encloses it."""
        return self.ts_us, -self.stop_us, self.event_id

    @property
    def rank(self) -> tuple[tuple[int, ...], tuple[int, int, str]]:
        """A record is superseded only by one of higher rank, so concurrent workers never hide both."""
        return self.tier, self.position

    @property
    def input_counts(self) -> set[int]:
        """Some emitters exclude cached tokens from the input, or reasoning from the output."""
        return {self.input_tokens, self.non_read_input_tokens, self.uncached_input_tokens}

    @property
    def output_counts(self) -> set[int]:
        return {self.output_tokens, self.visible_output_tokens}

    def set_original(self, original: Record, match_rule: str) -> None:
        self.original, self.match_rule = original, match_rule
        original.duplicates.append(self)

    def iter_group(self, excluded: set[Record] | frozenset[Record] = frozenset()) -> Iterator[Record]:
        """Yield this record and all that it supersedes, directly or not, except the subtrees of `excluded`."""
        group = [self]
        for record in group:
            group += (duplicate for duplicate in record.duplicates if duplicate not in excluded)
            yield record


_ID_PREFIX = pl.col("response_id").str.extract(r"^([a-z]{3,}[-_])")
_TRAIT_COLUMNS = (
    OBSERVER,
    IS_SPAN,
    SCOPE,
    SCOPE.str.contains(_SDK_SCOPE_PATTERN),
    IS_CODEX_LOG,
    _VIA,
    *map(pl.col, ("provider", "model", "requested_model", "operation")),
    pl.col("job_role") != "",
    pl.when(pl.col("response_id").str.contains(_GENERATED_ID_PATTERN))
    .then(pl.lit(""))
    .otherwise(_ID_PREFIX.fill_null(pl.col("response_id").str.len_bytes().cast(pl.String))),
    pl.col("response_id") != "",
    pl.col("request_id") != "",
    pl.col("latency_ms").is_not_null(),
    _get_count("input") + _get_count("output") > 0,
    pl.col("usage_state") == "complete",
    pl.col("status") != "ok",
    (pl.col("status") == "error") & (pl.col("http_status") >= 300).fill_null(pl.col("response_id") == ""),
    pl.col("status") == STATUS_REFUSED,
)
_RECORD_COLUMNS = (
    pl.col("ts").to_physical(),
    pl.col("ts").to_physical() + (pl.col("latency_ms").fill_null(0).clip(0, MAX_DURATION_MS) * 1000).cast(pl.Int64),
    *map(pl.col, ("event_id", "call_id", "part", "response_id", "request_id")),
    PROXY_REQUEST_ID,
    *map(pl.col, ("trace_id", "from_span")),
    _get_tag(PARENT_TAG),
    pl.col("service"),
    _get_count("input"),
    _get_count("input") - _get_count("cache_read"),
    _get_count("input") - _get_count("cache_read") - _get_count("cache_write"),
    _get_count("output"),
    _get_count("output") - _get_count("reasoning"),
    pl.col("superseded") > 0,
    *map(pl.col, ("is_resend", "event_revision")),
    pl.col("superseded_by_ts").to_physical(),
    *map(pl.col, ("superseded_by_id", "match_rule")),
)


def build_records(rows: pl.DataFrame) -> list[Record]:
    """Return the records of `rows` in rank order, with their stored links, and without the copies of a resent event."""
    trait_rows, record_rows = (
        rows.select(column.alias(str(index)) for index, column in enumerate(columns)).iter_rows()
        for columns in (_TRAIT_COLUMNS, _RECORD_COLUMNS)
    )
    records = [
        Record(row_index, *_build_traits(trait_values), *values)
        for row_index, (trait_values, values) in enumerate(zip(trait_rows, record_rows, strict=True))
    ]
    copy_keys = _find_resent_copies(records)
    records = sorted((record for record in records if record.key not in copy_keys), key=attrgetter("rank"))
    _restore_links(records, copy_keys)
    return records


def _restore_links(records: list[Record], copy_keys: set[RowKey]) -> None:
    """Drop a link to a resent copy, or one that concurrent workers have both used. That record is matched again."""
    records_by_key = {record.key: record for record in records}
    used_links: set[tuple[RowKey, str]] = set()
    for record in (record for record in records if record.link_event_id):
        link_key = (record.link_ts_us, record.link_event_id)
        is_exclusive = record.match_rule != PARENT_RULE
        if link_key in copy_keys or (is_exclusive and (link_key, record.traits.observer) in used_links):
            record.link_event_id = ""
        elif original := records_by_key.get(link_key):
            record.set_original(original, record.match_rule)
            if is_exclusive:
                used_links.add((link_key, record.traits.observer))


def _find_resent_copies(records: list[Record]) -> set[RowKey]:
    """`resends` leaves a copy visible if it is earlier or more complete than one that is superseded as a duplicate."""
    copy_keys = {record.key for record in records if record.is_resend}
    best_copies: dict[tuple[str, ...], Record] = {}
    events = (record for record in records if not (record.is_resend or record.traits.is_span))
    for record in sorted(events, key=_get_copy_sort_key):
        best = best_copies.setdefault((record.event_id, record.response_id, record.request_id), record)
        is_copy = best is not record and best.traits.observer == record.traits.observer
        has_same_usage = not record.traits.is_complete or record.input_tokens == best.input_tokens
        if record.is_superseded and (record.event_revision < best.event_revision or (is_copy and has_same_usage)):
            copy_keys.add(record.key)
    return copy_keys


def _get_copy_sort_key(event: Record) -> tuple[int, bool, bool, int]:
    return -event.event_revision, event.is_superseded, not event.traits.is_complete, event.ts_us


@lru_cache(maxsize=4096)
def _build_traits(values: tuple[object, ...]) -> tuple[Traits, tuple[int, ...]]:
    """Return the traits and the tier. A caller knows its proxy only by an address, unless `hosts` names it."""
    traits = Traits._make(values)
    if traits.is_span:
        return traits, (0, traits.has_tokens, traits.is_sdk_scope)
    is_named = not _ADDRESS_PATTERN.search(traits.provider)
    return traits, (1, bool(traits.via), is_named + is_known_provider(traits.provider))
