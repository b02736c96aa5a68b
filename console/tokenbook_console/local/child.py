"""A child process that exits with its parent and does not receive the terminal's SIGINT."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

# A watchdog in the child's process group waits for EOF on a pipe that only the parent holds, then kills the group.
# Unlike PR_SET_PDEATHSIG this works on macOS too, and does not fire when the thread that started the child ends.
_WATCHDOG_SCRIPT = 'exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) & exec "$@" 3<&-'

# Process-wide, for the fork handler: a fork that kept a pipe open would keep that child alive.
_children: WeakSet[ChildProcess] = WeakSet()


class ChildProcess:
    """Runs `command` in `working_directory`, and appends its output to `log_file`."""

    def __init__(self, command: Sequence[str], working_directory: Path, log_file: Path) -> None:
        self.log_file = log_file
        with log_file.open("ab") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "sh", *command],
                cwd=working_directory,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                start_new_session=True,
            )
        self.pid = self._process.pid
        _children.add(self)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def is_alive(self) -> bool:
        return self.exit_code is None

    def wait_for_success(self) -> bool:
        """Block until the child exits, and return whether its exit code is 0. An interruption kills it."""
        try:
            return self._process.wait() == 0
        finally:
            self.kill()

    def stop(self, timeout_seconds: float) -> None:
        """Send SIGTERM, then SIGKILL if the child is still running after `timeout_seconds`."""
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout_seconds)
        finally:
            self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._close_pipe()

    def read_log_tail(self) -> str:
        """Return the last lines of the log without stack frames, followed by the log's path."""
        lines = self.log_file.read_text("utf-8", errors="replace").splitlines()
        message_lines = [line[:400] for line in lines if line.strip() and not line.startswith("\t")]
        return "\n".join([*message_lines[-12:], f"The full log is {self.log_file}"])

    def _close_pipe(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()


def _close_pipes_after_fork() -> None:
    for child in _children:
        child._close_pipe()


os.register_at_fork(after_in_child=_close_pipes_after_fork)
