"""The matcher, without a database."""

import random
from datetime import timedelta

import polars as pl
import pytest

from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event
from tokenbook_ledger.frames import TIME, build_event_frame
from tokenbook_ledger.ingestion.duplicates import matching, rules
from tokenbook_ledger.ingestion.duplicates.call_ids import hash_strings
from tokenbook_ledger.ingestion.duplicates.records import build_records

SPAN = {"from_span": "1", "tags": {"otel.scope": "openai"}}
FRAMEWORK_SPAN = {"from_span": "2", "tags": {"otel.scope": "langchain"}}
CONSTANT_ID = {"response_id": "chatcmpl-0123456789abcdef"}
COPY_COUNT = 500


def make_records(fields):
    events = build_event_frame(make_usage_event(trace_id="trace", **event_fields) for event_fields in fields)
    blanks = dict.fromkeys(("observer", "superseded_by_id", "match_rule"), pl.lit(""))
    return build_records(events.with_columns(**blanks, superseded=0, is_resend=False, superseded_by_ts=pl.lit(0, TIME)))


def count_maximum_matching(spans, events):
    span_by_event = {}

    def assign_event(span, visited):
        for event in events:
            if span.ts_us <= event.ts_us <= span.stop_us and event not in visited:
                visited.add(event)
                if event not in span_by_event or assign_event(span_by_event[event], visited):
                    span_by_event[event] = span
                    return True
        return False

    return sum(assign_event(span, set()) for span in spans)


@pytest.mark.parametrize("seed", range(20))
def test_links_that_are_added_one_record_at_a_time_form_a_maximum_matching(seed):
    rng = random.Random(seed)
    records = make_records(
        {"ts": DEFAULT_TIMESTAMP + timedelta(seconds=rng.randrange(12)), "latency_ms": 1000 * rng.randrange(6)}
        | rng.choice((SPAN, {}))
        for _ in range(24)
    )
    rng.shuffle(records)
    for count in range(1, len(records) + 1):
        rules.link_spans(records[:count])
    spans, events = ([record for record in records if record.traits.is_span == side] for side in (True, False))
    originals = [span.original for span in spans if span.original]
    assert len(set(originals)) == len(originals) == count_maximum_matching(spans, events)


@pytest.mark.parametrize("skew_ms", [0, -100])
def test_concurrent_calls_with_a_constant_id_are_all_paired_with_their_proxys_events(skew_ms):
    """With equal clocks, a tenth of the callers also cancel, so that they have no counts to compare."""
    rng, fields = random.Random(0), []
    for index in range(300):
        ts = DEFAULT_TIMESTAMP + timedelta(seconds=rng.uniform(0, 60))
        call = CONSTANT_ID | {"latency_ms": rng.uniform(50, 5000), "billed_output_tokens": rng.randrange(3)}
        is_cancelled = not skew_ms and index % 10 == 0
        fields.append(
            (CONSTANT_ID | {"usage_state": "missing", "latency_ms": 20} if is_cancelled else call) | {"ts": ts}
        )
        fields.append(call | {"ts": ts + timedelta(milliseconds=skew_ms + 2), "tags": {"via": "gateway"}})
    records = make_records(fields)
    rules.link_events(records)
    assert [record.traits.via for record in records if not record.original] == ["gateway"] * 300


def build_nested_spans(index):
    child = {"from_span": f"child{index}", "tags": {"otel.scope": "openai", "otel.parent_span_id": f"parent{index}"}}
    return [child, FRAMEWORK_SPAN | {"from_span": f"parent{index}"}]


@pytest.mark.parametrize(
    "build_call",
    [
        pytest.param(lambda _: [SPAN], id="spans"),
        pytest.param(lambda _: [SPAN, FRAMEWORK_SPAN, {}], id="spans and events"),
        pytest.param(build_nested_spans, id="nested spans"),
        pytest.param(lambda _: [SPAN | CONSTANT_ID, CONSTANT_ID], id="constant id"),
        pytest.param(lambda index: [SPAN | {"response_id": f"{index:04}x"}, {}], id="distinct ids"),
        pytest.param(lambda _: [CONSTANT_ID, CONSTANT_ID | {"tags": {"via": "gateway"}}], id="gateway"),
    ],
)
def test_equal_concurrent_calls_all_count_and_each_is_compared_with_few_records(monkeypatch, build_call):
    records = make_records(fields for index in range(COPY_COUNT) for fields in build_call(index))
    find_root, has_same_model, visits = matching.find_root, rules._has_same_model, []
    monkeypatch.setattr(matching, "find_root", lambda *arguments: visits.append(1) or find_root(*arguments))
    monkeypatch.setattr(rules, "_has_same_model", lambda *arguments: visits.append(1) or has_same_model(*arguments))
    rules.link_events(records)
    rules.link_spans(records)
    assert sum(record.original is None for record in records) == COPY_COUNT
    assert len(visits) <= 10 * len(records)


def test_the_stored_hash_of_a_string_is_stable_and_ignores_its_neighbors():
    strings = ["", "a", "é" * 9, "chatcmpl-0123456789abcdef", *(f"req_{number}" for number in range(200))]
    hashes = hash_strings(pl.Series(strings)).tolist()
    assert hashes == [hash_strings(pl.Series([string])).item() for string in strings]
    assert (hashes[3], len(set(hashes))) == (523242992576788103, len(strings))
