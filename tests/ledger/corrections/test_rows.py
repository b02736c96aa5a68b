"""The effect of a timeline on rows, without a database."""

import random
from datetime import timedelta
from itertools import pairwise

import pytest

from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event
from tokenbook_ledger.corrections.requests import RetagRequest, is_identifier
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.frames import build_event_frame
from tokenbook_ledger.ingestion.corrections.records import is_payload_erased
from tokenbook_ledger.ingestion.corrections.rows import CORRECTION_COUNT, apply_corrections, restore_labels
from tokenbook_ledger.ingestion.corrections.timeline import Correction, CorrectionTimeline
from tokenbook_schemas.event import EARLIEST_TS

HASH_KEY = "dummy-key"
VALUES = {"tenant": ("", "a", "b"), "feature": ("", "x", "y"), "user_id": ("u", "u1"), "tags.plan": ("free", "paid")}
TIMES = [DEFAULT_TIMESTAMP + timedelta(hours=hour) for hour in range(4)]


def build_correction(revision, kind, conditions, labels=None, start=EARLIEST_TS, end=TIMES[-1]):
    hash_identifier = CorrectionTimeline(hash_key=HASH_KEY).hash_identifier
    hashes = {name: hash_identifier(value) for name, value in conditions.items() if is_identifier(name)}
    return Correction(revision, kind, start, end, conditions, hashes, labels or {})


def generate_correction(generator, revision):
    def choose_values(names):
        return {name: generator.choice(VALUES[name]) for name in names}

    end = generator.choice(TIMES[1:])
    if generator.random() < 0.3:
        return build_correction(revision, "erase", choose_values(["tenant", "user_id"]), end=end)
    conditions = choose_values(generator.sample(list(VALUES), generator.randint(1, 2)))
    labels = choose_values([generator.choice(["tenant", "feature"])])
    return build_correction(revision, "retag", conditions, labels, generator.choice(TIMES[:2]), end)


def correct_call(call, entries):
    """A model: each correction changes the result of the one before it."""
    for entry in entries:
        if entry.start <= call["ts"] < entry.end and entry.conditions.items() <= call.items():
            call = call | (entry.labels or {"user_id": "", "tags.plan": None})
    return call


@pytest.mark.parametrize("seed", range(12))
def test_stored_rows_and_a_replay_both_equal_the_model(seed):
    generator = random.Random(seed)
    calls = [{name: generator.choice(values) for name, values in (VALUES | {"ts": TIMES}).items()} for _ in range(60)]
    sent = build_event_frame(make_usage_event(**call, tags={"plan": call["tags.plan"]}) for call in calls)
    entries = [generate_correction(generator, revision) for revision in range(1, 9)]
    stored, counts = sent, []
    for revision in range(1, len(entries) + 1):
        stored = apply_corrections(stored, timeline := CorrectionTimeline(entries[:revision], HASH_KEY))
        counts.append(stored.select(CORRECTION_COUNT).to_series())

    assert stored.equals(apply_corrections(sent, timeline))
    assert all((earlier <= later).all() for earlier, later in pairwise(counts))
    rows = stored.select("tenant", "feature", "user_id", "ts", "tags").to_dicts()
    assert [row | {"tags.plan": row.pop("tags").get("plan")} for row in rows] == [
        correct_call(call, entries) for call in calls
    ]
    assert restore_labels(stored).select("tenant", "feature").equals(sent.select("tenant", "feature"))


def test_calls_after_every_correction_are_not_processed():
    events = build_event_frame([make_usage_event(ts=TIMES[-1], tenant="a", user_id="u")])
    entries = [build_correction(1, "erase", {"tenant": "a", "user_id": "u"})]
    assert apply_corrections(events, CorrectionTimeline(entries, HASH_KEY)) is events


def test_an_erasure_retains_the_tags_that_a_total_depends_on():
    tags = {"email": "u@example.com", "session_id": "s", "via": "gateway", "omitted_refusals": "3"}
    events = build_event_frame([make_usage_event(tenant="a", user_id="u", tags=tags)])
    timeline = CorrectionTimeline([build_correction(1, "erase", {"tenant": "a", "user_id": "u"})], HASH_KEY)
    assert apply_corrections(events, timeline)["tags"].to_list() == [{"via": "gateway", "omitted_refusals": "3"}]


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b'{"tenant": "a", "user_id": "512"}', True),
        (b'{"tenant": "a", "user_id": 512}', True),
        (b'{"tenant": "a", "user_id": "512", "model": "trunc', True),
        (b'{"tenant": "a", "user_id": "512", "ts": "2026-04-01T00:00:00Z"}', False),
        (b'{"tenant": "a", "user_id": "5120"}', False),
        (b'{"tenant": "b", "user_id": "512"}', False),
        (b'{"tenant": "a", "tags": {"user_id": "512"}}', False),
        (b'["a", "512"]', False),
        (b"\xff", False),
        (None, False),
    ],
)
def test_a_dead_letter_is_erased_only_for_that_user_of_that_tenant(payload, expected):
    timeline = CorrectionTimeline([build_correction(1, "erase", {"tenant": "a", "user_id": "512"})], HASH_KEY)
    assert is_payload_erased(payload, timeline) is expected


@pytest.mark.parametrize(
    ("where", "labels", "message"),
    [
        ({"tenat": "a"}, {"tenant": "b"}, "cannot select calls by 'tenat'. Did you mean tenant"),
        ({"tags.": "a"}, {"tenant": "b"}, "cannot select calls by 'tags.'"),
        ({"tenant": "a"}, {"user_id": "b"}, "cannot set 'user_id'"),
        ({"user_id": ""}, {"tenant": "b"}, "user_id needs a value"),
        ({"agent": "a", "tags.agent": "b"}, {"tenant": "b"}, "two values for tags.agent"),
    ],
)
def test_an_invalid_retag_is_refused(where, labels, message):
    with pytest.raises(UserError, match=message):
        RetagRequest(where=where, set=labels).resolve_conditions()


def test_a_tag_that_is_stored_in_a_column_selects_that_column():
    request = RetagRequest(where={"tags.service": "a", "tags.model": "b", "tool": "c"}, set={"tenant": "d"})
    assert request.resolve_conditions() == {"service": "a", "tags.model": "b", "tags.tool": "c"}
