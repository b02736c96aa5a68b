"""Adds `include_usage` to chat requests, without which a stream reports no usage, and filters out its effects."""

import json
import re

from tokenbook.dialects.values import Json, as_dict, parse_json

COMPACT_NULL_USAGE = b',"usage":null'
_NULL_USAGE = re.compile(rb', ?"usage": ?null(?=[,}])|"usage": ?null, ?')
_MAX_LINE_BYTES = 1 << 20


def add_include_usage(body: bytes, request: Json) -> bytes | None:
    """Return `body` with `include_usage` set, or None if the caller has set it or Azure would reject it."""
    options = request.get("stream_options")
    if as_dict(options).get("include_usage") or request.get("data_sources"):
        return None
    if "stream_options" not in request:
        return body.rstrip()[:-1] + b',"stream_options":{"include_usage":true}}'
    payload = json.loads(body)
    payload["stream_options"] = {**as_dict(options), "include_usage": True}
    return json.dumps(payload, separators=(",", ":")).encode()


def is_include_usage_error(error_body: bytes) -> bool:
    return b"stream_options" in error_body or b"include_usage" in error_body


class UsageChunkFilter:
    """Removes what `include_usage` adds to a stream: the usage-only chunk, and the null `usage` of the others."""

    def __init__(self) -> None:
        self.partial_line = b""
        """An incomplete last line, withheld until its end arrives. No parser can use it before then."""
        self._after_dropped_line = False

    def filter(self, chunk: bytes) -> bytes:
        lines, partial_line = self.partial_line + chunk, b""
        if not lines.endswith(b"\n") and len(lines) < _MAX_LINE_BYTES:
            split_index = lines.rfind(b"\n") + 1
            lines, partial_line = lines[:split_index], lines[split_index:]
        output = lines.replace(COMPACT_NULL_USAGE, b"")
        if self._after_dropped_line or b'"usage"' in output:
            output = b"".join(map(self._filter_line, output.splitlines(keepends=True)))
        self.partial_line = partial_line
        return output

    def _filter_line(self, line: bytes) -> bytes:
        after_dropped_line, self._after_dropped_line = self._after_dropped_line, False
        if after_dropped_line and not line.strip():
            return b""
        if b"null" in line:
            line = _NULL_USAGE.sub(b"", line)
        if b'"usage"' in line:
            frame = as_dict(parse_json(line.removeprefix(b"data:")))
            if frame.get("usage") and not frame.get("choices") and not frame.get("error"):
                self._after_dropped_line = True
                return b""
        return line
