from uuid import UUID

import pytest

from tokenbook import delivery
from tokenbook.outcomes import outcome
from tokenbook_schemas.records import parse_record


@pytest.fixture
def notices(monkeypatch):
    records = []
    monkeypatch.setattr(delivery, "capture_callbacks", [lambda raw: records.append(parse_record(raw))])
    return records


def test_outcomes_are_valid_notices_with_increasing_timestamps(notices):
    outcome("ans_1", correct=False)
    outcome("ans_1", correct=True)
    assert [(notice.trace_id, notice.correct) for notice in notices] == [("ans_1", False), ("ans_1", True)]
    assert notices[0].ts < notices[1].ts


def test_a_trace_id_is_converted_like_a_tag_value(notices):
    outcome(UUID(int=1), correct=1)
    assert (notices[0].trace_id, notices[0].correct) == (str(UUID(int=1)), True)


@pytest.mark.parametrize(("trace_id", "correct"), [(None, True), ("", True), ("a", 0.7), ("a", "false"), ("a", None)])
def test_an_empty_trace_id_or_a_non_boolean_outcome_is_rejected(notices, trace_id, correct):
    with pytest.raises(ValueError, match="outcome"):
        outcome(trace_id, correct=correct)
    assert notices == []
