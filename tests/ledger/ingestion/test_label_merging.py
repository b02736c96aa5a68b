import pytest

from tokenbook_ledger.ingestion.duplicates.label_merging import merge_labels
from tokenbook_ledger.ingestion.spans import FILLED_TAG, LABEL_COLUMNS

NESTED = {"agent": "reader", "tool": "search", "call_path": "triage/tool:search/reader"}


def build_row(tags):
    return dict.fromkeys(LABEL_COLUMNS, "") | {"tags": tags}


@pytest.mark.parametrize(
    ("preferred", "expected"),
    [
        ({}, NESTED),
        ({"agent": "reader"}, NESTED),
        ({"agent": "writer"}, {"agent": "writer"}),
        ({"tool": "fetch"}, {"tool": "fetch"}),
        ({"agent": "reader", "call_path": "reader"}, {"agent": "reader", "call_path": "reader"}),
    ],
)
def test_a_call_path_is_never_mixed_with_the_agent_or_tool_of_another_record(preferred, expected):
    with_span = merge_labels(build_row(preferred), [], [build_row(NESTED)])
    assert {key: value for key, value in with_span["tags"].items() if key != FILLED_TAG} == expected
    assert merge_labels(with_span, [], [build_row(NESTED)]) == with_span
    assert merge_labels(build_row(NESTED), [build_row(preferred)], [])["tags"] == expected


def test_a_merge_without_the_span_keeps_its_labels():
    merged = merge_labels(build_row({}), [], [build_row(NESTED | {"a,b": "x"})])
    assert merge_labels(merged, [build_row({})], []) == merged
