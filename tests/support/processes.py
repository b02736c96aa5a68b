"""Real workers and real `tokenbook` processes."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.console import ADMIN_TOKEN, CommandResult, build_auth_headers
from tokenbook_console.local.ports import find_free_port
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_stream.worker import Worker

TOKENBOOK_COMMAND = [sys.executable, "-m", "tokenbook_console"]


def wait_until(condition, timeout_seconds=90):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout_seconds} s"
        time.sleep(0.1)
    return result


@contextmanager
def start_worker_thread(db, servers, topic, group=None, **options):
    """Run a worker on a thread. `worker.outcome` is its future, whose error is raised unless the test clears it."""
    ensure_first_card(db)
    worker = Worker(db, {"bootstrap.servers": servers, "session.timeout.ms": "4000"}, topic, group, **options)
    with ThreadPoolExecutor(1) as pool:
        worker.outcome = pool.submit(worker.run)
        try:
            yield worker
        finally:
            worker.stop()
    if worker.outcome:
        worker.outcome.result()


def run_tokenbook(*arguments, env=None, **options):
    command = [*TOKENBOOK_COMMAND, *map(str, arguments)]
    env = os.environ | (env or {})
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180, **options)
    return CommandResult(result.returncode, result.stdout, result.stderr)


@contextmanager
def start_tokenbook_process(log, *arguments, env=None):
    with log.open("a") as output:
        command = [*TOKENBOOK_COMMAND, *map(str, arguments)]
        process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
            print(log.read_text())


def is_healthy(url):
    try:
        return httpx2.get(f"{url}/healthz", trust_env=False).status_code == 200
    except httpx2.TransportError:
        return False


class StackProcess:
    def __init__(self, process, data_directory, url):
        self.process, self.data_directory, self.url = process, data_directory, url
        self.api = httpx2.Client(base_url=url, headers=build_auth_headers(ADMIN_TOKEN), trust_env=False, timeout=90)

    def run_cli(self, *arguments):
        return run_tokenbook(*arguments, "--data", self.data_directory)

    def get_usage_total(self, **params):
        return self.api.get("/v1/usage", params=params).raise_for_status().json()["total"]


@contextmanager
def start_stack_process(data_directory, *arguments, env=None):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    arguments = ["up", "--data", data_directory, "--port", port, *arguments]
    env = {"TOKENBOOK_TOKEN": ADMIN_TOKEN} | (env or {})
    with start_tokenbook_process(data_directory.with_suffix(".log"), *arguments, env=env) as process:
        wait_until(lambda: process.poll() is not None or is_healthy(url), 200)
        assert process.poll() is None
        yield StackProcess(process, data_directory, url)


@pytest.fixture
def stack(tmp_path, builtin_broker, topic):
    """`tokenbook up` on the built-in broker. It starts slowly: prefer `api`, `cli` or `start_worker_thread`."""
    with start_stack_process(tmp_path / "data", "--kafka", builtin_broker.servers, "--topic", topic) as process:
        yield process
