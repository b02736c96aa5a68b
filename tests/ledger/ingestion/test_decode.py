import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tokenbook_ledger.frames import SCHEMA, build_event_frame
from tokenbook_ledger.ingestion import decode
from tokenbook_ledger.ingestion.decode import decode_records
from tokenbook_schemas import limits
from tokenbook_schemas.event import UsageEvent
from tokenbook_schemas.records import InvalidRecord, parse_record

EVENT_ID = "0b8f7a4e-6f0e-4c58-9d7e-1c2d3e4f5a6b"
REQUIRED_FIELDS = {
    "event_id": EVENT_ID,
    "ts": "2026-03-10T12:30:00Z",
    "provider": "openai",
    "model": "gpt-4o",
    "status": "ok",
}


def make_record(**fields):
    return json.dumps(REQUIRED_FIELDS | {"event_id": str(uuid4())} | fields).encode()


EDGE_VALUES = [
    *(None, True, False, 0, 1, 2, -1, -0.0, 1.0, 1.5, 1e400, 65535, 65536, 10**10, 10**12, 10**12 + 1, 2**64, [], [1]),
    *("", "1", "ok", "partial", "result", "é" * 512, "x" * 513, "😀" * 512, "\ud800", "a\nb", "\x00", "x" * 8193),
    *(EVENT_ID, EVENT_ID.upper(), EVENT_ID.replace("-", ""), f"{EVENT_ID}\n"),
    *("0.1", "1e3", "-0.1", "1000000000", "1000000000.000000000001"),
    *("0.0000000000005", "NaN", "٣", "2026-02-30T00:00:00Z", "2026-03-10T23:59:60Z", "2026-03-10T24:00:00Z"),
    *("2026-03-10T12:30:00", "2026-03-10T12:30:00.123+00:00", "2026-03-10T12:30:00.5Z", "2026-03-10T12:30:00+05:30"),
    *("2026-03-10T12:30:00.123456789Z", "2019-12-31T23:59:59Z", "2020-01-01T00:00:00Z", "2100-01-01T00:00:00Z"),
    *({}, {"a": "b"}, {"a": 1}, {"a": 1.5}, {"a": -1}, {"a": None}, {"": "b"}, {"k" * 129: "b"}, {"a": {"b": "c"}}),
    *({str(index): "v" for index in range(64)}, {str(index): "v" for index in range(65)}, {"a": True}),
]
FIELDS = [*SCHEMA, "unknown", "input_tokens", "tokenbook_notice"]


def assert_agrees_with_pydantic(values):
    events, expected_errors = [], {}
    for index, value in enumerate(values):
        try:
            events.append(parse_record(value))
        except InvalidRecord as error:
            expected_errors[index] = str(error)
    decoded = decode_records(values)
    assert {index: str(error) for index, error in decoded.rejected.items()} == expected_errors
    expected = build_event_frame(event for event in events if isinstance(event, UsageEvent))
    assert decoded.events.schema == SCHEMA
    assert sorted(map(repr, decoded.events.rows())) == sorted(map(repr, expected.rows()))


def test_every_edge_value_in_every_field_decodes_as_in_pydantic():
    assert_agrees_with_pydantic([make_record(**{name: value}) for name in FIELDS for value in EDGE_VALUES])


@st.composite
def generate_corrupted_record(draw):
    fields = draw(
        st.dictionaries(st.sampled_from(FIELDS), st.sampled_from(EDGE_VALUES) | st.text() | st.floats(), max_size=3)
    )
    raw = bytearray(make_record(**{"event_id": EVENT_ID, "billed_input_tokens": 5} | fields))
    for _ in range(draw(st.integers(0, 2))):
        index = draw(st.integers(0, len(raw) - 1))
        raw[index : index + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(raw)


@settings(max_examples=150)
@given(st.lists(generate_corrupted_record() | st.none() | st.binary(), max_size=12))
def test_corrupted_records_decode_as_in_pydantic(values):
    assert_agrees_with_pydantic(values)


def test_an_invalid_record_leaves_the_other_records_on_the_fast_path(monkeypatch):
    slow_path_records = []
    monkeypatch.setattr(decode, "parse_record", lambda raw, **_: slow_path_records.append(raw) or parse_record(raw))
    canonical_records = [
        make_record(tenant=None, tags={"a": "b"}, billed_units={"web_searches": 2}, reported_cost_usd="0.25")
    ] * 5000
    decoded = decode_records([*canonical_records, b"{", make_record()])
    assert slow_path_records == [b"{"]
    assert (decoded.events.height, list(decoded.rejected)) == (5001, [5000])


def test_a_field_that_the_sample_missed_is_decoded(monkeypatch):
    monkeypatch.setattr(decode, "_FIELD_SAMPLE_SIZE", 1)
    rare_fields = {"tenant": "acme", "attempt": 2, "billed_output_tokens": 7}
    events = decode_records([make_record(**{name: value}) for name, value in rare_fields.items()]).events
    assert set(events.select(list(rare_fields)).rows()) == {("acme", 1, None), ("", 2, None), ("", 1, 7)}


def test_a_record_may_span_lines_but_may_not_contain_two_events():
    multiline_record = json.dumps(REQUIRED_FIELDS, indent=2).encode()
    decoded = decode_records([multiline_record, make_record() + b"\n" + make_record()])
    assert (decoded.events["event_id"].to_list(), list(decoded.rejected)) == ([EVENT_ID], [1])


def test_unknown_fields_are_accepted_and_cannot_set_a_price():
    decoded = decode_records([make_record(future={"a": [1]}, billed_cost_usd="9")])
    assert (decoded.events.height, decoded.events.columns) == (1, list(SCHEMA))


def test_an_unknown_scalar_field_stays_on_the_fast_path(monkeypatch):
    monkeypatch.setattr(decode, "parse_record", None)
    records = [make_record(**{"sdk.version": value}, max_tokens=5) for value in ("1.2", 3, None)]
    assert decode_records(records).events.height == 3


@pytest.mark.parametrize(("misnamed_count", "sample_size"), [(1, 0), (1, 400), (300, 400)])
def test_a_misnamed_field_makes_its_event_partial_whether_or_not_it_is_sampled(
    monkeypatch, misnamed_count, sample_size
):
    monkeypatch.setattr(decode, "_FIELD_SAMPLE_SIZE", sample_size)
    misnamed = make_record(billed_input_tokens=5, billed_ouput_tokens=7, cost_usd="0.1", usage_state="complete")
    events = decode_records([make_record(billed_input_tokens=5)] * 99 + [misnamed] * misnamed_count).events
    assert set(events.group_by("usage_state", "usage_flag", "billed_input_tokens").len().rows()) == {
        ("complete", "", 5, 99),
        ("partial", "unknown_field:billed_ouput_tokens,cost_usd", 5, misnamed_count),
    }


def test_no_rejection_contains_a_value_or_a_map_key():
    values = ["§secret", "§" * 32, "§" * 9000, ["§"], {"§": ["§"]}, {"§" * 200: 1}, "2026-03-10T12:30:§"]
    records = [make_record(**{name: value}) for name in FIELDS for value in values]
    records += [make_record(tokenbook_notice="drop", until="§"), '{"§": §}'.encode(), '"§"'.encode()]
    errors = set(map(str, decode_records(records, reject_misnamed_fields=True).rejected.values()))
    assert [error for error in errors if "§" in error] == []
    assert {
        "event_id: Input should be a valid UUID",
        "tags: a key is invalid: String should have at most 128 characters",
        "billed_units: a value is invalid: Input should be a valid number",
        "Input should have one of 'drop', 'probe', 'job_output', 'outcome', 'spans' in 'tokenbook_notice'",
    } <= errors


def test_usage_is_complete_only_where_something_was_reported():
    values = [
        make_record(),
        make_record(billed_output_tokens=0),
        make_record(billed_units={"images": 1}),
        make_record(reported_cost_usd="0"),
    ]
    assert decode_records(values).events["usage_state"].to_list() == ["missing", "complete", "complete", "complete"]


def test_a_cost_sent_as_a_json_number_is_exact():
    events = decode_records([make_record(reported_cost_usd=0.1), make_record(reported_cost_usd=2.5e-7)]).events
    costs = events.select("reported_cost_usd")
    expected = pl.DataFrame({"reported_cost_usd": [Decimal("0.1"), Decimal("0.00000025")]})
    assert_frame_equal(costs, expected.cast(costs.schema))


@pytest.mark.parametrize(
    ("value", "field", "cause"),
    [
        (None, "", "null"),
        (b"", "", "invalid JSON"),
        (b"[]", "", "not a JSON object"),
        (b"[" * 100_000, "", "recursion limit"),
        (make_record(padding="x" * limits.MAX_RECORD_BYTES), "", "the limit is"),
        (make_record()[:-1] + b" " * limits.MAX_RECORD_BYTES + b"}", "", "the limit is"),
        (make_record(billed_input_tokens="12"), "billed_input_tokens", "valid integer"),
        (make_record(billed_input_tokens=-1), "billed_input_tokens", "greater than or equal to 0"),
        (make_record(billed_output_tokens=2**63), "billed_output_tokens", "less than or equal"),
        (make_record(ts="1970-01-01T00:00:00Z"), "ts", "greater than"),
        (make_record(ts="2099-01-01T00:00:00Z"), "ts", "future"),
        (make_record(ts="2026-03-10T12:30:00"), "ts", "timezone"),
        (make_record(tenant="x" * 513), "tenant", "at most 512"),
        (make_record(tags={str(index): "" for index in range(65)}), "tags", "at most 64"),
        (make_record(schema_version=2, status="new"), "schema_version", "upgrade Tokenbook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rejection_names_the_field_and_the_cause(value, field, cause):
    (error,) = decode_records([value], latest=datetime(2030, 1, 1, tzinfo=UTC)).rejected.values()
    assert error.field == field
    assert cause in error.cause
