"""The tap's entry points. A sampled call's event is emitted again later with its segments, and replaces the first.

For each attempt, call `sample_call` as it starts. If that returns a `SampledCall`, pass each decoded response chunk to
`on_chunk`, call `enqueue_profile` after the event is emitted, and drop the reference. A flush or an exit calls
`drain_backlog` first. None of these raises.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from time import time

from tokenbook import attribution, delivery, faults, settings
from tokenbook.dialects.routes import PROMPT_OPERATIONS
from tokenbook.dialects.values import EventFields, as_dict, parse_json
from tokenbook.prompts import keys, retrieved_chunks
from tokenbook.prompts.backlog import Backlog
from tokenbook.prompts.counter import count_tokens
from tokenbook.prompts.profile import Tokenizer, build_profile_fields
from tokenbook.prompts.sampler import CALL_OVERHEAD_BYTES, Sampler
from tokenbook.prompts.splitter import split_prompt
from tokenbook.prompts.tool_calls import drop_unnamed_frames, find_called_tools

_MAX_RESPONSE_BYTES = 1 << 20

configured = False
_sampler = Sampler()
_tokenizer: Tokenizer | None = None
_backlogs: dict[int, Backlog] = {}  # by pid: a forked child must not use its parent's thread or jobs


class SampledCall:
    __slots__ = ("chunks", "response_body", "secret", "weight")

    def __init__(self, weight: float, chunks: list[str], secret: bytes | None) -> None:
        self.weight, self.chunks, self.secret = weight, chunks, secret
        self.response_body: bytearray | None = bytearray()

    def on_chunk(self, chunk: bytes) -> None:
        """Buffer the response, only to find which tools it called."""
        if self.response_body is not None:
            self.response_body += chunk
            if len(self.response_body) > _MAX_RESPONSE_BYTES:
                self.response_body = None

    def release_buffers(self) -> None:
        if self.response_body:
            drop_unnamed_frames(self.response_body)


def configure_sampling(*, sample_rate: float | None = None, tokenizer: Tokenizer | None = None) -> None:
    """`sample_rate` defaults to `TOKENBOOK_SEGMENT_SAMPLE`, then to an adaptive rate. Raises `ValueError`."""
    global configured, _sampler, _tokenizer
    raw_rate = settings.read_variable("SEGMENT_SAMPLE") if sample_rate is None else sample_rate
    try:
        sample_rate = None if raw_rate is None else float(raw_rate)
    except ValueError:
        sample_rate = -1
    if sample_rate is not None and not 0 <= sample_rate <= 1:
        raise ValueError(f"the segment sample must be a number from 0 to 1, such as 0.1, not {raw_rate!r}")
    if tokenizer is not None and not (callable(tokenizer) and isinstance(tokenizer("A test."), int)):
        raise ValueError("the tokenizer must return a text's number of tokens, as in lambda text: len(encode(text))")
    configured, _sampler, _tokenizer = True, Sampler(sample_rate), tokenizer


def count_text_tokens(text: str) -> int:
    return (_tokenizer or count_tokens)(text)


def sample_call(
    event: EventFields, request_body: bytes, get_headers: Callable[[], Mapping[bytes, bytes]]
) -> SampledCall | None:
    """Return None if the call is not sampled, as under `testing.capture`. Must run in the caller's context."""
    try:
        if event.get("operation") not in PROMPT_OPERATIONS or delivery.capture_callbacks:
            return None
        weight = _sampler.sample_request(request_body, event.get("user_id"), time())
        if weight is None:
            return None
        chunks = retrieved_chunks.get_chunk_texts(attribution.scope.get())
        return SampledCall(weight, chunks, keys.extract_api_key(get_headers()))
    except Exception:
        faults.report_exception("sampling")
        return None


def enqueue_profile(sampled_call: SampledCall, event: EventFields, request_body: bytes) -> None:
    """Queue the profiling of `event`, as it was emitted. Skips an event with no reported input tokens to apportion."""
    try:
        if event.get("billed_input_tokens") and not event.get("job_role"):
            body_bytes = len(request_body) + len(sampled_call.response_body or b"")
            size_bytes = CALL_OVERHEAD_BYTES + body_bytes + sum(map(len, sampled_call.chunks))
            backlog = _backlogs.get(os.getpid()) or _backlogs.setdefault(os.getpid(), Backlog())
            if not backlog.add_job(partial(_emit_profiled_event, sampled_call, event.copy(), request_body), size_bytes):
                faults.log_warning("segments", "a sampled prompt was not split, as the prompt backlog is full")
    except Exception:
        faults.report_exception("sampling")


def drain_backlog(timeout: float) -> None:
    """Emit the queued profiles, for at most `timeout` seconds."""
    if backlog := _backlogs.get(os.getpid()):
        backlog.drain_jobs(timeout)


def _emit_profiled_event(sampled_call: SampledCall, event: EventFields, body: bytes) -> None:
    prompt = split_prompt(as_dict(parse_json(body)), sampled_call.chunks)
    if not prompt.blocks:
        return
    can_detect_tool_calls = event["status"] == "ok" and any(block.tool for block in prompt.blocks)
    fields = build_profile_fields(
        prompt,
        event["model"],
        event["billed_input_tokens"],
        key=keys.derive_hash_key(sampled_call.secret),
        weight=sampled_call.weight,
        tokenizer=_tokenizer,
        called=find_called_tools(bytes(sampled_call.response_body or b"")) if can_detect_tool_calls else None,
    )
    if not delivery.capture_callbacks:  # a capture must not receive a call that started before it
        delivery.emit_event(event | fields)


delivery.before_flush_callbacks.append(drain_backlog)
os.register_at_fork(after_in_child=_backlogs.clear)
