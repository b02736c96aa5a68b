import json

import pytest

from tokenbook.prompts.tool_calls import drop_unnamed_frames, find_called_tools

ECHOED_REQUEST = {"tools": [{"name": "find"}, {"name": "idle"}]}


@pytest.mark.parametrize(
    ("response", "expected_names"),
    [
        (b'data: {"choices":[{"delta":{"tool_calls":[{"function":{"name":"find"}}]}}]}\n\n', {"find"}),
        (b'{"content":[{"type":"text","text":"\\"name\\": \\"idle\\""}]}', set()),
        (
            json.dumps(ECHOED_REQUEST | {"output": [{"type": "function_call", "name": "find"}]}, indent=2).encode(),
            {"find"},
        ),
        (b"data: %b\n\n" % json.dumps({"response": ECHOED_REQUEST}).encode(), set()),
        (b'\0\0\1{"start":{"toolUse":{"name":"find"}}}\xff', {"find"}),
        (b'\0\0\1{"bytes":"e30="}', None),
        (b"", None),
    ],
)
def test_called_tools_are_found_in_the_response(response, expected_names):
    assert find_called_tools(response) == expected_names


def test_dropping_unnamed_frames_at_any_point_keeps_the_called_tools():
    frames = [{"response": ECHOED_REQUEST}, *[{"delta": "word"}] * 5, {"item": {"name": "find"}}, {"delta": "word"}]
    stream = b"".join(b"event: frame\r\ndata: %b\r\n\r\n" % json.dumps(frame).encode() for frame in frames)
    for index in range(len(stream) + 1):
        drop_unnamed_frames(start := bytearray(stream[:index]))
        assert find_called_tools(bytes(start) + stream[index:]) == {"find"}
    assert b"word" not in start
