from hypothesis import given
from hypothesis import strategies as st

from tokenbook_schemas.call_paths import ELLIPSIS, append_segment, parse_call_path
from tokenbook_schemas.limits import MAX_LABEL_CHARS

NAMES = st.lists(st.sampled_from(["a", "é", "/", "%", "%2F", "%3A", "tool:"]), min_size=1, max_size=4).map("".join)


def build_path(segments):
    call_path = ""
    for segment in segments:
        call_path = append_segment(call_path, *segment)
    return call_path


@given(st.lists(st.tuples(st.sampled_from(["agent", "tool"]), NAMES), max_size=8))
def test_a_path_is_parsed_to_its_segments(segments):
    assert parse_call_path(build_path(segments)) == segments


def test_a_long_path_keeps_its_root_and_its_last_segment():
    call_path = build_path(("agent", f"agent-{index}") for index in range(500))
    names = [segment.name for segment in parse_call_path(call_path)]
    assert len(call_path) <= MAX_LABEL_CHARS
    assert names == [*(f"agent-{index}" for index in range(len(names) - 2)), ELLIPSIS, "agent-499"]
