"""Processes that call a fake provider through the OpenAI SDK as fast as they can, under budgets of `tokenbook up`.

python -m benchmarks.budget_enforcement [--processes 3 30] [--budgets 1000 1000000]
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import httpx2
import openai

import tokenbook
from tokenbook import budgets
from tokenbook.console_api import ConsoleApi
from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_ledger.budgets.enforcement.snapshot import SNAPSHOT_TTL_SECONDS

LIMIT_USD = Decimal(5)
CALL_USD = Decimal("0.01")
REPLY = json.dumps(
    {
        "id": "",
        "object": "chat.completion",
        "model": "gpt-4o-2024-08-06",
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Yes."}}],
        "usage": {"prompt_tokens": 2000, "completion_tokens": 500},
    }
).encode()
_FAR_CALL_COUNT = 500
_NAMED_TENANT_COUNT = 200
_BUDGETS_PER_REQUEST = 50_000


class Addresses(NamedTuple):
    url: str
    token: str
    kafka: str
    provider_url: str
    journal: str


class ProviderHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(REPLY)))
        self.end_headers()
        self.wfile.write(REPLY)

    def log_message(self, format: str, *args: object) -> None:
        pass


class ProviderServer(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def start_stack() -> Iterator[Addresses]:
    with tempfile.TemporaryDirectory() as temp_directory, ProviderServer(("127.0.0.1", 0), ProviderHandler) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        directory, log_path = DataDirectory(Path(temp_directory, "data")), Path(temp_directory, "up.log")
        command = [sys.executable, "-m", "tokenbook_console", "up", "--data", str(directory.path), "--port", "0"]
        environment = os.environ | {"XDG_STATE_HOME": temp_directory}
        with log_path.open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
            try:
                while not directory.is_running() or not (addresses := directory.read_addresses()):
                    assert process.poll() is None, log_path.read_text()
                    time.sleep(0.5)
                token, provider_url = (
                    directory.token_file.read_text().strip(),
                    f"http://127.0.0.1:{provider.server_port}",
                )
                yield Addresses(addresses.url, token, addresses.kafka, provider_url, f"{temp_directory}/journal")
            finally:
                process.terminate()


def start_service(addresses: Addresses) -> Callable[[str], object]:
    """Return a function that makes one call for a tenant."""
    os.environ.update(TOKENBOOK_URL=addresses.url, TOKENBOOK_TOKEN=addresses.token)
    hosts = {addresses.provider_url.removeprefix("http://"): "openai"}
    tokenbook.init(kafka=addresses.kafka, journal=addresses.journal, hosts=hosts, enforce_budgets=True)
    client = openai.OpenAI(base_url=f"{addresses.provider_url}/v1", api_key="dummy")

    def make_call(tenant: str) -> object:
        with tokenbook.tags(tenant=tenant):
            return client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Well?"}])

    return make_call


def call_until_refused(addresses: Addresses, tenant: str, max_calls: int, barrier: Any) -> dict[str, Any]:
    make_call = start_service(addresses)
    waits: dict[int, float] = {}
    call_count, reason, wait = 0, None, budgets.BudgetPending.wait

    def measure_wait(pending: budgets.BudgetPending) -> None:
        started_at = time.monotonic()
        wait(pending)
        waits[call_count] = waits.get(call_count, 0) + time.monotonic() - started_at

    barrier.wait()
    with patch.object(budgets.BudgetPending, "wait", measure_wait):
        try:
            while call_count < max_calls:
                make_call(tenant)
                call_count += 1
        except tokenbook.BudgetExceeded as refusal:
            reason = refusal.reason
    assert tokenbook.flush(60)
    return {"call_count": call_count, "reason": reason, "waits": waits}


def measure_state_size(addresses: Addresses, budget_count: int, barrier: Any) -> dict[str, Any]:
    """The process calls for the same number of tenants, whatever `budget_count` is."""
    sizes, fetch_json = [], ConsoleApi.fetch_json

    def measure_exchange(api: ConsoleApi, path: str, body: object, timeout_seconds: float) -> object:
        started_at = time.monotonic()
        response = fetch_json(api, path, body, timeout_seconds)
        request_bytes, response_bytes = (len(json.dumps(value, separators=(",", ":"))) for value in (body, response))
        sizes.append((request_bytes, response_bytes, time.monotonic() - started_at))
        return response

    with patch.object(ConsoleApi, "fetch_json", measure_exchange):
        make_call = start_service(addresses)
        make_call("tenant-0")
        tracemalloc.start()
        for index in range(_NAMED_TENANT_COUNT):
            make_call(f"tenant-{index * budget_count // _NAMED_TENANT_COUNT}")
            time.sleep(0.05)
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/tokenbook/*")])
    request_sizes, response_sizes, durations = zip(*sizes, strict=True)
    return {
        "budgets": budget_count,
        "library_kb": sum(entry.size for entry in snapshot.statistics("filename")) // 1000,
        "requests": len(sizes),
        "max_request_bytes": max(request_sizes),
        "max_response_bytes": max(response_sizes),
        "median_exchange_ms": round(statistics.median(durations) * 1000),
    }


def measure_call_overhead(addresses: Addresses, barrier: Any) -> dict[str, Any]:
    """The CPU time of `admit_call` and `record_events`, without a transport."""
    start_service(addresses)("far")
    event = {"tenant": "far", "provider": "openai", "model": "gpt-4o-mini", "status": "ok", "billed_input_tokens": 10}
    call_count, started_at = 100_000, time.thread_time()
    for _ in range(call_count):
        with suppress(budgets.BudgetPending):
            budgets.admit_call(event).record_events([event])
    return {"cpu_us_per_call": round((time.thread_time() - started_at) / call_count * 1e6, 1)}


def run_processes(count: int, function: Callable[..., dict[str, Any]], *arguments: object) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["openai.resources.chat", "httpx2"])
    with context.Manager() as manager, context.Pool(count) as pool:
        results = pool.starmap(function, [(*arguments, manager.Barrier(count))] * count, chunksize=1)
        pool.close()
        pool.join()
        return results


def put_budgets(api: httpx2.Client, tenants: Sequence[str], limit_usd: Decimal) -> None:
    for chunk in batched(tenants, _BUDGETS_PER_REQUEST, strict=False):
        rows = ({"name": name, "tenant": name, "period": "month", "limit_usd": str(limit_usd)} for name in chunk)
        api.put("/v1/budgets", content="\n".join(map(json.dumps, rows))).raise_for_status()
    time.sleep(SNAPSHOT_TTL_SECONDS)


def query_final_spend(api: httpx2.Client, tenant: str, call_count: int) -> Decimal:
    deadline = time.monotonic() + 60
    while True:
        spent_usd = Decimal(api.get("/v1/budgets", params={"tenant": tenant}).json()["rows"][0]["spent_usd"])
        if spent_usd >= call_count * CALL_USD or time.monotonic() > deadline:
            return spent_usd
        time.sleep(0.5)


def measure_overshoot(api: httpx2.Client, addresses: Addresses, process_count: int) -> dict[str, Any]:
    tenant = f"near-{process_count}"
    put_budgets(api, [tenant], LIMIT_USD)
    results = run_processes(process_count, call_until_refused, addresses, tenant, 10_000)
    call_count = sum(result["call_count"] for result in results)
    spent_usd = query_final_spend(api, tenant, call_count)
    late_job = run_processes(1, call_until_refused, addresses, tenant, 1)[0]
    return {
        "processes": process_count,
        "ledger_spend_usd": float(spent_usd),
        "provider_spend_usd": float(call_count * CALL_USD),
        "bound_usd": float(LIMIT_USD * Decimal("1.05") + process_count * CALL_USD),
        "refusal_reasons": sorted({result["reason"] for result in results}),
        "longest_wait_s": round(max(max(result["waits"].values(), default=0) for result in results), 2),
        "one_call_job_refusal": late_job["reason"],
    }


def measure_far_waits(api: httpx2.Client, addresses: Addresses) -> dict[str, Any]:
    put_budgets(api, ["far"], Decimal(5000))
    results = run_processes(3, call_until_refused, addresses, "far", _FAR_CALL_COUNT)
    return {
        "calls_far_from_limit": sum(result["call_count"] for result in results),
        "first_call_wait_ms": [round(result["waits"].get(0, 0) * 1000) for result in results],
        "later_calls_that_waited": sum(len(result["waits"].keys() - {0}) for result in results),
    } | run_processes(1, measure_call_overhead, addresses)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, nargs="*", default=[3, 30])
    parser.add_argument("--budgets", type=int, nargs="*", default=[1000, 1_000_000])
    options = parser.parse_args()
    with start_stack() as addresses:
        headers = {"Authorization": f"Bearer {addresses.token}"}
        api = httpx2.Client(base_url=addresses.url, headers=headers, timeout=300, trust_env=False)
        print(json.dumps(measure_far_waits(api, addresses)), flush=True)
        for process_count in options.processes:
            print(json.dumps(measure_overshoot(api, addresses, process_count)), flush=True)
        for budget_count in options.budgets:
            put_budgets(api, [f"tenant-{index}" for index in range(budget_count)], Decimal(500))
            print(json.dumps(run_processes(1, measure_state_size, addresses, budget_count)[0]), flush=True)


if __name__ == "__main__":
    main()
