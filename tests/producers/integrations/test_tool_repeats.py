import pytest

from tokenbook.integrations.tool_repeats import MAX_COUNTED_CALLS, MAX_HASHED_CHARS, MAX_HASHED_VALUES, ToolCallCounter

LONG_TEXT = "x" * 10 * MAX_HASHED_CHARS
CYCLIC_LIST = []
CYCLIC_LIST.append(CYCLIC_LIST)


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ('{"a": 1, "b": [null, "x"]}', {"b": [None, "x"], "a": 1}, 2),
        ("not JSON", "not JSON", 2),
        (None, None, 2),
        ({"a": LONG_TEXT}, {"a": LONG_TEXT}, 2),
        ({"a": LONG_TEXT + "1"}, {"a": LONG_TEXT + "2"}, 1),
        ({"a": LONG_TEXT}, {"a": LONG_TEXT + "x"}, 1),
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}, 1),
        ([[1], 2], [[1, 2]], 1),
        ([-1], [-2], 1),
        ([1], ["1"], 1),
    ],
    ids=range(10),
)
def test_equal_arguments_are_a_repeat(first, second, count):
    counter = ToolCallCounter()
    assert (counter.count_call("t", first), counter.count_call("other", first)) == (1, 1)
    assert counter.count_call("t", second) == count


@pytest.mark.parametrize(
    "arguments", [[0] * (MAX_HASHED_VALUES + 1), [LONG_TEXT] * 100, CYCLIC_LIST, {1: 1}, [object()]], ids=range(5)
)
def test_arguments_that_are_too_large_or_not_json_are_not_compared(arguments):
    counter = ToolCallCounter()
    assert [counter.count_call("t", arguments) for _ in range(2)] == [1, 1]


def test_only_recent_calls_are_remembered():
    counter = ToolCallCounter()
    for index in range(MAX_COUNTED_CALLS):
        counter.count_call("t", index)
        count = counter.count_call("t", "frequent")
    assert (count, counter.count_call("t", 1), counter.count_call("t", 0)) == (MAX_COUNTED_CALLS, 2, 1)
