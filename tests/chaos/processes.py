"""Processes that can be killed, suspended and restarted, and that exit with the run."""

import os
import signal
import sys
from contextlib import contextmanager

import httpx2

from tests.support.prerequisites import REPOSITORY_ROOT
from tokenbook_console.local.child import ChildProcess
from tokenbook_console.local.ports import find_free_port


class RestartableProcess:
    def __init__(self, log_file, environment, module, *arguments):
        assignments = [f"{name}={value}" for name, value in environment.items()]
        self._command = ["env", *assignments, sys.executable, "-m", module, *map(str, arguments)]
        self.log_file = log_file
        self._child = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def pid(self):
        return self._child.pid

    @property
    def exit_code(self):
        """None while it runs, and after `kill()`."""
        child = self._child
        return child.exit_code if child else None

    def check_exit_code(self, *, allow_success=False):
        """Fail with the end of the log if the process has exited. `allow_success` accepts exit code 0."""
        exit_code = self.exit_code
        assert exit_code is None or (allow_success and exit_code == 0), (
            f"{self.log_file.stem} exited with {exit_code}:\n{self.log_file.read_text()[-3000:]}"
        )

    def start(self):
        self._child = ChildProcess(self._command, REPOSITORY_ROOT, self.log_file)

    def kill(self):
        child, self._child = self._child, None
        if child:
            child.kill()


class ServiceProcess(RestartableProcess):
    """`tokenbook worker` or `tokenbook serve`, on a free port."""

    def __init__(self, log_file, environment, role, module="tokenbook_console"):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(log_file, environment, module, role, "--port", port)

    def get_health_status(self):
        """Return the `status` of `/healthz`, or None if the port is unreachable."""
        self.check_exit_code()
        try:
            return httpx2.get(f"{self.url}/healthz", trust_env=False, verify=False).json()["status"]
        except httpx2.TransportError:
            return None


@contextmanager
def suspend_process(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)
