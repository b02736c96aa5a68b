"""The calls of a run, their costs and their states. This module imports nothing from the product."""

import mmap
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

FIRST_HOUR = datetime(2026, 3, 10, tzinfo=UTC)
HOUR_COUNT = 72
RECENT_MINUTE_COUNT = 30
_RECENT_CALL_INTERVAL = 5  # one call in this many is dated shortly before the run, since only those minutes are sealed
_LATE_EVENT_INTERVAL = 20_000  # one call in this many is dated in an earlier period, which invalidates its seal
_MAX_DELAY_IN_PERIODS = 12
_VERY_LATE_EVENT_INTERVAL = 160_000  # these have any delay; more of them would keep a day from ever being sealed

# The providers' list prices on all those days, in millionths of a dollar per million tokens: input, cache read, output.
_MODELS = (
    ("openai", "gpt-4o", 2_500_000, 1_250_000, 10_000_000),
    ("openai", "gpt-4o-mini", 150_000, 75_000, 600_000),
    ("openai", "gpt-4.1", 2_000_000, 500_000, 8_000_000),
    ("anthropic", "claude-haiku-4-5", 1_000_000, 100_000, 5_000_000),
    ("anthropic", "claude-sonnet-4-5", 3_000_000, 300_000, 15_000_000),
)

# A producer records the state before and after each call into the product, so a SIGKILL leaves one of these.
UNSTARTED, STARTING, IN_FLIGHT, FINISHING, FINISHED = range(5)


class Call(NamedTuple):
    start_fields: dict
    end_fields: dict
    minute: int
    """Since the epoch."""
    picodollars: int


@dataclass(frozen=True)
class CallSequence:
    """Deterministic calls. Their timestamps advance through past hours and recent minutes, which get sealed."""

    seed: int
    count: int
    start_minute: int = field(default_factory=lambda: int(time.time()) // 60)

    def __getitem__(self, index):
        digest = blake2b(b"%d/%d" % (self.seed, index), digest_size=32).digest()
        late_draw, offset_ms, input_tokens, cached_tokens, output_tokens, tenant, model, _ = memoryview(digest).cast(
            "I"
        )
        is_recent = index % _RECENT_CALL_INTERVAL == 0
        period_index = index * (RECENT_MINUTE_COUNT if is_recent else HOUR_COUNT) // self.count
        if late_draw % _LATE_EVENT_INTERVAL == 0:
            is_very_late = late_draw % _VERY_LATE_EVENT_INTERVAL == 0
            max_delay = period_index if is_very_late else min(period_index, _MAX_DELAY_IN_PERIODS)
            period_index -= offset_ms % (max_delay + 1)
        if is_recent:
            minute = self.start_minute - RECENT_MINUTE_COUNT + period_index
        else:
            minute = int(FIRST_HOUR.timestamp()) // 60 + period_index * 60 + offset_ms // 60_000 % 60
        provider, name, input_rate, cache_rate, output_rate = _MODELS[model % len(_MODELS)]
        input_tokens, output_tokens = 1 + input_tokens % 50_000, output_tokens % 4000
        cached_tokens %= input_tokens
        start_fields = {
            "event_id": f"{index:08x}-0000-4000-8000-{digest[26:].hex()}",
            "ts": f"{_format_minute(minute)}:{offset_ms // 1000 % 60:02}.{offset_ms % 1000:03}Z",
            "provider": provider,
            "model": name,
            "tenant": f"tenant-{tenant % 50}",
            "feature": f"feature-{tenant % 7}",
            "user_id": f"user-{tenant % 3}",
            "trace_id": f"run-{index // 50}",
        }
        end_fields = {
            "status": "ok",
            "usage_state": "complete",
            "billed_input_tokens": input_tokens,
            "billed_cache_read_tokens": cached_tokens,
            "billed_output_tokens": output_tokens,
        }
        picodollars = (
            (input_tokens - cached_tokens) * input_rate + cached_tokens * cache_rate + output_tokens * output_rate
        )
        return Call(start_fields, end_fields, minute, picodollars)


@cache
def _format_minute(minute):
    return f"{datetime.fromtimestamp(minute * 60, UTC):%Y-%m-%dT%H:%M}"


def parse_call_index(event_id):
    return int(event_id[:8], 16)


class CallStateFile:
    """A memory-mapped file, which survives a killed writer: the current call limit, then one state byte per call."""

    def __init__(self, path: Path, count: int):
        with path.open("ab+") as file:
            file.truncate(8 + count)
            mapping = memoryview(mmap.mmap(file.fileno(), 0))
        self._call_limit, self.states = mapping[:8].cast("Q"), mapping[8:]

    @property
    def call_limit(self):
        return self._call_limit[0]

    @call_limit.setter
    def call_limit(self, limit):
        self._call_limit[0] = limit

    def count_in_state(self, state):
        return bytes(self.states).count(state)
