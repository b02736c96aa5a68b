"""Readers for a streamed response: server-sent events, JSON Lines, or AWS's binary event stream."""

import re
from binascii import a2b_base64

from tokenbook.dialects import token_heuristics
from tokenbook.dialects.base import MAX_OBJECT_BYTES, Dialect, ResponseState
from tokenbook.dialects.tails import create_tail_detector
from tokenbook.dialects.values import as_dict, parse_json

_BLOCK_BYTES = 64 * 1024
_INITIAL_FRAME_COUNT = 3
_TAIL_BYTES = 2048
_DONE = re.compile(rb"\ndata: ?\[DONE\]")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_FIELD_NAME = re.compile(rb"^(?:data:|(?:event|id|retry)?:.*)", re.MULTILINE)
_AWS_FRAME_NAME = re.compile(rb":(event-type|exception-type|error-code)\x07\x00(.)", re.DOTALL)


class LineStreamReader:
    """Buffers chunks and searches them a block at a time. Only frames that match `dialect.frame_patterns` are parsed.

    The first frames, which have the id, the model and the first token, and the likely last frame are parsed on arrival.
    """

    def __init__(self, dialect: Dialect, state: ResponseState) -> None:
        self.tail_detector = create_tail_detector(dialect, state.request)
        self._dialect = dialect
        self._state = state
        self._chunks = [b"\n"]  # every block starts and ends with a line break
        self._size = 0
        self._eager = True
        self._initial_frames_remaining = _INITIAL_FRAME_COUNT
        self._partial_frame = b""
        self._uncounted_blocks: list[bytes] = []
        self._uncounted_bytes = 0
        self._text_delta_count = self._text_bytes = 0

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if detector := self.tail_detector:
            if detector.overlap and self._has_last_frame(detector.overlap + chunk):
                self._eager = True
            detector.feed(chunk)
        if self._has_last_frame(chunk):
            self._eager = True
        if self._eager or self._size > _BLOCK_BYTES:
            if b"\n" in chunk:
                self.parse_buffered_lines()
            elif self._size > MAX_OBJECT_BYTES:
                self._chunks, self._size = [b"\n"], 0

    def append_searched(self, data: bytes) -> None:
        """Like `feed`, for data that the caller has already searched for the end of the reply and stream."""
        self._chunks.append(data)
        self._size += len(data)

    def get_remaining_bytes(self) -> int:
        """Return how many more bytes `feed` would buffer without parsing, unless they end the reply or stream."""
        detector = self.tail_detector
        needs_every_chunk = self._eager or (detector and (detector.is_in_tail or detector.overlap))
        return 0 if needs_every_chunk else _BLOCK_BYTES - self._size

    def end(self, is_complete: bool) -> None:
        self._chunks.append(b"\n\n")
        self.parse_buffered_lines()

    def parse_buffered_lines(self) -> None:
        """Update the response state with every complete line in the buffer."""
        data = b"".join(self._chunks)
        line_end = data.rfind(b"\n")
        self._chunks, self._size = [data[line_end:]], len(data) - line_end
        self._scan_block(data[: line_end + 1])

    def release_buffers(self) -> None:
        if self._chunks[-1].find(b"\n", 1) > 0:  # a long line would be copied again for each of its chunks
            self.parse_buffered_lines()
        self.estimate_output_tokens()

    def estimate_output_tokens(self) -> int:
        """Each text delta counts as at least one token."""
        if self._dialect.text_pattern:
            text_deltas = self._dialect.text_pattern.findall(b"".join(self._uncounted_blocks))
            self._text_delta_count += len(text_deltas)
            self._text_bytes += token_heuristics.count_text_bytes(text_deltas)
        self._uncounted_blocks, self._uncounted_bytes = [], 0
        return max(self._text_delta_count, self._text_bytes // token_heuristics.BYTES_PER_TOKEN)

    def _has_last_frame(self, data: bytes) -> bool:
        return data.rfind(self._dialect.last_frame_marker, self._dialect.last_frame_search_start) >= 0

    def _scan_block(self, block: bytes) -> None:
        state, dialect = self._state, self._dialect
        if text_pattern := dialect.text_pattern:
            self._uncounted_blocks.append(block)
            self._uncounted_bytes += len(block)
            if self._uncounted_bytes > 2 * _BLOCK_BYTES:
                self.estimate_output_tokens()
        if not state.first_token_received:
            state.first_token_received = bool(text_pattern and text_pattern.search(block))
            self._eager = not state.first_token_received or self._has_last_frame(block)
        if self._partial_frame:
            block, self._partial_frame = self._partial_frame + block[1:], b""

        tail_start = max(0, len(block) - _TAIL_BYTES)
        is_done = _DONE.search(block, tail_start) is not None
        search_start = 0
        # Counts are running totals, so earlier frames can be skipped if the last frames have them.
        if is_done and dialect.final_usage_pattern and dialect.final_usage_pattern.search(block, tail_start):
            search_start = tail_start
        line_starts = {
            block.rfind(b"\n", 0, match.start()) + 1
            for pattern in dialect.frame_patterns
            for match in pattern.finditer(block, search_start)
        }
        index = 0
        while self._initial_frames_remaining and not state.response_id and (index := block.find(b"{", index)) > 0:
            self._initial_frames_remaining -= 1
            line_starts.add(block.rfind(b"\n", 0, index) + 1)
            index = block.find(b"\n", index)
        parsed_end = 0
        for start in sorted(line_starts):
            if start >= parsed_end:
                parsed_end = self._parse_frame_at(block, start)
        if is_done:
            state.stream_closed = True

    def _parse_frame_at(self, block: bytes, start: int) -> int:
        """Parse the frame that contains the line at index `start`, and return the frame's end index."""
        end = block.find(b"\n", start)
        if block.startswith((b"event:", b":"), start):
            return end
        frame = parse_json(block[start:end].removeprefix(b"data:"))
        if frame is None:  # a multi-line frame, such as a Gemini error
            blank_line = _BLANK_LINE.search(block, start)
            start = max(block.rfind(b"\n\n", 0, start), block.rfind(b"\n\r\n", 0, start), 0)
            if blank_line is None:
                if len(block) - start < _BLOCK_BYTES and not self._dialect.json_lines:
                    self._partial_frame = block[start:]
                    return len(block)
                return end
            end = blank_line.start()
            frame = parse_json(_FIELD_NAME.sub(b"", block[start:end]))
        if type(frame) is dict:
            self._dialect.parse_frame(self._state, frame)
        return end


class BatchResultReader(LineStreamReader):
    """Parses every line, and stops if the first line is not a batch result."""

    def _scan_block(self, block: bytes) -> None:
        for line in block.splitlines():
            if line.strip() and not self._state.stream_closed:
                self._dialect.parse_frame(self._state, as_dict(parse_json(line)))


class AwsEventStreamReader(LineStreamReader):
    """Converts each frame to a JSON line: the model's native JSON for Invoke, else `{event name: payload}`.

    A frame is its length, its headers' length and a checksum (4 bytes each), the headers, the payload and a checksum.
    """

    def __init__(self, dialect: Dialect, state: ResponseState) -> None:
        super().__init__(dialect, state)
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> None:
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= 12:
            length = int.from_bytes(buffer[:4])
            if not 16 <= length <= MAX_OBJECT_BYTES:
                raise ValueError("not an AWS event stream")
            if len(buffer) < length:
                return
            frame = bytes(buffer[: length - 4])
            del buffer[:length]
            line = _convert_frame_to_json(frame)
            self._eager |= line.startswith(b'{"error"')  # botocore raises at this frame, and leaves the stream open
            super().feed(line.replace(b"\n", b" ") + b"\n\n")


def _convert_frame_to_json(frame: bytes) -> bytes:
    payload_start = 12 + int.from_bytes(frame[4:8])
    header = _AWS_FRAME_NAME.search(frame, 12, payload_start)
    if header is None:
        return b""
    name = frame[header.end() : header.end() + header[2][0]]
    if header[1] != b"event-type":
        return b'{"error":{"code":"%b"}}' % name
    if name == b"chunk":
        return a2b_base64(as_dict(parse_json(frame[payload_start:])).get("bytes", ""))
    return b'{"%b":%b}' % (name, frame[payload_start:])
