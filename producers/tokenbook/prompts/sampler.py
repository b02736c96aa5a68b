"""Selects the calls to profile: every call at low load, and whole conversations at high load."""

from math import exp
from random import Random
from zlib import crc32

# The cost of profiling a call is proportional to its body size plus this fixed overhead.
CALL_OVERHEAD_BYTES = 16_000
LOAD_THRESHOLD_BYTES = 2_000_000
LOAD_DECAY_SECONDS = 120.0
# Above `LOAD_THRESHOLD_BYTES`, the sampled load falls smoothly to this fraction of the threshold and stays there.
_HIGH_LOAD_WORK_FRACTION = 0.25

_DECAY_STEP_SECONDS = 2.0
_MAX_SEARCH_BYTES = 24_000
_CONVERSATION_KEY_BYTES = 1500
_SEED_ROTATION_SECONDS = 6 * 3600
_FREQUENCY_WINDOW_SECONDS, _FREQUENT_KEY_CALLS, _FREQUENCY_BUCKETS = 60, 16, 8192
_CLOSING_BRACE = ord("}")

_random = Random().random  # the host may have seeded the global generator


class Sampler:
    """Takes no lock. A race can shift a call's sampling probability slightly, but its weight still matches it."""

    def __init__(self, sample_rate: float | None = None) -> None:
        self._sample_rate = sample_rate
        self._load = 0.0
        self._load_decayed_at = 0.0
        self._key_counts = bytearray(_FREQUENCY_BUCKETS)
        self._window_index = 0.0

    def sample_request(self, body: bytes, user_id: str | None, now: float) -> float | None:
        """Return the call's weight (1 / probability), or None if it is not sampled. `now` is the Unix time."""
        sample_rate = self._sample_rate
        if sample_rate is None:
            if not 0 <= (elapsed_seconds := now - self._load_decayed_at) < _DECAY_STEP_SECONDS:
                self._load *= exp(-abs(elapsed_seconds) / LOAD_DECAY_SECONDS)
                self._load_decayed_at = now
            self._load = load = self._load + (CALL_OVERHEAD_BYTES + len(body))
            headroom = LOAD_THRESHOLD_BYTES / load
            sample_rate = headroom * (headroom if headroom > _HIGH_LOAD_WORK_FRACTION else _HIGH_LOAD_WORK_FRACTION)
        if sample_rate >= 1:
            return 1.0
        key = user_id.encode() if user_id else _extract_first_assistant_text(body)
        return 1 / sample_rate if (self._draw_for_conversation(key, now) if key else _random()) < sample_rate else None

    def _draw_for_conversation(self, key: bytes, now: float) -> float:
        """Return a number in [0, 1) that is the same for all calls with `key`, in every process.

        A key that very many calls share is not a conversation, so after `_FREQUENT_KEY_CALLS` calls in a window, each
        call draws independently.
        """
        if now // _FREQUENCY_WINDOW_SECONDS != self._window_index:
            self._key_counts, self._window_index = bytearray(_FREQUENCY_BUCKETS), now // _FREQUENCY_WINDOW_SECONDS
        key_hash = crc32(key, int(now // _SEED_ROTATION_SECONDS))
        call_count = self._key_counts[key_hash % _FREQUENCY_BUCKETS]
        if call_count >= _FREQUENT_KEY_CALLS:
            return _random()
        self._key_counts[key_hash % _FREQUENCY_BUCKETS] = call_count + 1
        return key_hash * 0x9E3779B1 % 2**32 / 2**32


def _extract_first_assistant_text(body: bytes) -> bytes:
    """Return the longest string in the first assistant message. Every later turn repeats it, in any block format."""
    first_message_end = body.find(_CLOSING_BRACE, 0, _MAX_SEARCH_BYTES)  # a fast search that skips a long message
    role_index = body.find(b'"assistant"', first_message_end, _MAX_SEARCH_BYTES) if first_message_end > 0 else -1
    if role_index < 0:
        return b""
    if body[role_index + 11 : role_index + 12] == b"}":  # the role follows the content
        message = body[max(role_index - 2 * _CONVERSATION_KEY_BYTES, 0) : role_index].rpartition(b'"user"')[2]
        return max(message.split(b'"'), key=len)[-_CONVERSATION_KEY_BYTES:]
    message = body[role_index : role_index + 2 * _CONVERSATION_KEY_BYTES].partition(b'"user"')[0]
    return max(message.split(b'"'), key=len)[:_CONVERSATION_KEY_BYTES]
