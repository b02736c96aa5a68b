import re

from tokenbook.dialects.values import parse_json

_NAME_FIELD = re.compile(rb'"name":\s*("(?:[^"\\]|\\.)*")')
_ECHOED_REQUEST_KEYS = ("tools", "tool_choice")


def find_called_tools(response: bytes) -> set[str] | None:
    """Return each `name` value in the response, except in echoed request fields. None if that cannot be determined."""
    if not response or b'{"bytes":' in response:  # Bedrock's InvokeModel streams encode their frames in base64
        return None
    if b'"tools"' not in response:
        return set(map(parse_json, _NAME_FIELD.findall(response)))
    lines = (line.removeprefix(b"data:") for line in response.splitlines() if b'"name"' in line)
    pending = [parse_json(response) or list(map(parse_json, lines))]
    names = set()
    while pending:
        value = pending.pop()
        if type(value) is list:
            pending += value
        elif type(value) is dict:
            pending += [child for key, child in value.items() if key not in _ECHOED_REQUEST_KEYS]
            if type(value.get("name")) is str:
                names.add(value["name"])
    return names


def drop_unnamed_frames(response: bytearray) -> None:
    """Shorten the start of a stream of server-sent events, without changing the result of `find_called_tools`."""
    if response.startswith((b"data:", b"event:")) and b"\n" in response:
        first_line, *lines, incomplete_line = response.split(b"\n")
        response[:] = b"\n".join((first_line, *(line for line in lines if b'"name"' in line), incomplete_line))
