"""A service with one meter. It runs in that meter's virtual environment, and serves JSON Lines on stdin and stdout."""

import asyncio
import gc
import json
import os
import random
import subprocess
import sys
from collections.abc import Awaitable, Callable
from time import perf_counter, process_time, thread_time
from typing import Any

import openai

_DOCUMENT = 'The clause reads "net 30 days" [see annex].\nIt was agreed by both parties in écrit. ' * 1170
_SMALL_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello?"}]}
REQUESTS: dict[str, dict[str, Any]] = {
    "small": _SMALL_REQUEST,
    "100 KB prompt": {"model": "gpt-4o", "messages": [{"role": "user", "content": _DOCUMENT}]},
    "200-chunk stream": {**_SMALL_REQUEST, "stream": True},
    # Short vectors, left in base64: decoding three million floats varies by more than any of the meters adds.
    "2,048 embeddings": {
        "dimensions": 256,
        "encoding_format": "base64",
        "model": "text-embedding-3-small",
        "input": [f"Passage {index} of the handbook." for index in range(2048)],
    },
}
type Flush = Callable[[], object]
type Call = Callable[[dict[str, Any]], Awaitable[None]]


# Each meter is imported inside its function, because the import is part of the measured start-up.
def start_tokenbook(url: str) -> Flush:
    import tokenbook

    tokenbook.init(service="benchmark", hosts={url: "openai"})
    tokenbook.tags(tenant="acme", feature="help-center", step="generate").__enter__()
    return lambda: tokenbook.flush(60)


def start_langfuse(url: str) -> Flush:
    import langfuse.openai

    # Its OpenAI wrapper cannot disable content capture. A mask avoids serialising the content.
    client = langfuse.Langfuse(public_key="pk", secret_key="sk", base_url=f"{url}/langfuse", mask=lambda **_: None)
    return client.flush


def start_openllmetry(url: str) -> Flush:
    os.environ.update(TRACELOOP_TRACE_CONTENT="false", TRACELOOP_TELEMETRY="false")
    from opentelemetry import trace
    from traceloop.sdk import Traceloop

    Traceloop.init(app_name="benchmark", api_endpoint=f"{url}/openllmetry", api_key="dummy", telemetry_enabled=False)
    return trace.get_tracer_provider().force_flush


METERS = {"tokenbook": start_tokenbook, "langfuse": start_langfuse, "openllmetry": start_openllmetry}


def create_request_sender(url: str, is_async: bool) -> Call:
    """Bind every method that a meter patches, so that a sender created before the meter starts stays unmetered."""
    client: Any = (openai.AsyncOpenAI if is_async else openai.OpenAI)(api_key="dummy", base_url=f"{url}/v1")
    client.request, client._client.send = client.request, client._client.send
    chat, embed = client.chat.completions.create, client.embeddings.create

    async def send_request(request: dict[str, Any]) -> None:
        create = embed if "input" in request else chat
        result = await create(**request) if is_async else create(**request)
        if "stream" in request and is_async:
            async for _ in result:
                pass
        elif "stream" in request:
            for _ in result:
                pass

    return send_request


def read_resident_memory_mib() -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


async def measure_paired_calls(senders: tuple[Call, Call], request: dict[str, Any], pair_count: int) -> list[float]:
    """Return this thread's CPU seconds per unmetered call and per metered call. Blocks run in random order."""
    seconds = [0.0, 0.0]
    for index in random.sample((0, 1) * 4, 8):  # a fixed order would correlate with the garbage collector
        started_at = thread_time()
        for _ in range(pair_count // 4):
            await senders[index](request)
        seconds[index] += thread_time() - started_at
    return [total / pair_count for total in seconds]


async def measure_paced_calls(
    senders: tuple[Call, Call], request: dict[str, Any], pair_count: int, pairs_per_second: float
) -> list[float]:
    """Like `measure_paired_calls`, but each call starts at a random time, so arrivals are a Poisson process."""
    seconds, first_call_at = [0.0, 0.0], perf_counter()
    schedule = sorted((random.uniform(0, pair_count / pairs_per_second), index) for index in (0, 1) * pair_count)
    for offset_seconds, index in schedule:
        await asyncio.sleep(first_call_at + offset_seconds - perf_counter())
        started_at = thread_time()
        await senders[index](request)
        seconds[index] += thread_time() - started_at
    return [total / pair_count for total in seconds]


async def serve_requests(meter: str, url: str) -> None:
    response_stream, sys.stdout = sys.stdout, sys.stderr
    bare_senders = [create_request_sender(url, is_async) for is_async in (False, True)]
    first_client = openai.OpenAI(api_key="dummy", base_url=f"{url}/v1")
    await bare_senders[0](_SMALL_REQUEST)
    memory, started_at, cpu = read_resident_memory_mib(), perf_counter(), process_time()
    flush = METERS[meter](url)
    init_seconds = perf_counter() - started_at
    first_client.chat.completions.create(**_SMALL_REQUEST)  # a meter may defer loading until it has something to send
    flush()
    response: object = [init_seconds, process_time() - cpu, read_resident_memory_mib() - memory]
    metered_senders = [create_request_sender(url, is_async) for is_async in (False, True)]
    gc.freeze()  # otherwise a full collection of the SDK's classes is charged to one of the two senders
    while True:
        print(json.dumps(response), file=response_stream, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if request := json.loads(line):
            case, is_async, pair_count, *pairs_per_second = request
            senders = (bare_senders[is_async], metered_senders[is_async])
            measure_calls = measure_paced_calls if pairs_per_second else measure_paired_calls
            response = await measure_calls(senders, REQUESTS[case], pair_count, *pairs_per_second)
        else:  # an empty request: flush, and report the total CPU of all other threads
            flush()
            response = process_time() - thread_time()


if __name__ == "__main__":
    asyncio.run(serve_requests(*sys.argv[1:]))
