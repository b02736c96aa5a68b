"""Runs one release's `tokenbook` executable on a data directory and a journal."""

import fcntl
import json
import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import httpx2

from tests.support.processes import is_healthy, wait_until

# A journal is bound to the broker's address, so the port is part of the fixture. It is outside the ranges of
# ephemeral ports and of the ports that other tests use.
KAFKA_PORT = 14092
KAFKA_ADDRESS = f"127.0.0.1:{KAFKA_PORT}"
ADMIN_TOKEN = "dummy-admin-token"
TIMEOUT_SECONDS = 120


@contextmanager
def lock_kafka_port():
    """Serialize concurrent test runs on one machine, which would all bind `KAFKA_PORT`."""
    with Path(tempfile.gettempdir(), f"tokenbook-port-{KAFKA_PORT}-{os.geteuid()}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


class Release:
    """`directory` holds `data/` and `journal/`, and is the working directory of every command."""

    def __init__(self, executable, directory):
        self.executable = executable
        self.directory = directory

    def run_process(self, *arguments):
        command = [self.executable, *arguments]
        return subprocess.run(command, cwd=self.directory, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)

    def run_command(self, *arguments):
        """Return the standard output. Fail unless the exit status is 0."""
        result = self.run_process(*arguments)
        assert result.returncode == 0, f"{arguments} exited with {result.returncode}: {result.stdout}{result.stderr}"
        return result.stdout

    def run_query(self, sql):
        return json.loads(self.run_command("sql", sql, "--format", "json", "--data", "data"))["rows"]

    def ship_journal(self):
        self.run_command("ship", "--once", "--journal", "journal", "--kafka", KAFKA_ADDRESS, "--timeout", "60")

    @contextmanager
    def start_stack(self, *arguments):
        """Run `tokenbook up` with `arguments`, and yield an HTTP client that sends the admin token."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        command = [self.executable, "up", "--data", "data", "--port", str(port), *arguments]
        with subprocess.Popen(command, cwd=self.directory) as process:
            try:
                wait_until(lambda: process.poll() is not None or is_healthy(url), TIMEOUT_SECONDS)
                assert process.poll() is None, f"tokenbook up exited with {process.returncode}"
                with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=TIMEOUT_SECONDS) as api:
                    yield api
                process.terminate()
                assert process.wait(TIMEOUT_SECONDS) == 0
            finally:
                process.kill()


def get_json(api, path):
    return api.get(path).raise_for_status().json()


def wait_until_stored(api):
    """Wait until every record produced before this call is stored."""
    wait_for_timestamp(api, "/v1/usage", "data_through", datetime.now(UTC))


def wait_for_timestamp(api, path, field, minimum):
    wait_until(lambda: (value := get_json(api, path)[field]) and datetime.fromisoformat(value) > minimum)
