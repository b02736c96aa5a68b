"""A size-limited tmpfs in a private mount namespace, which tests fill instead of the machine's disk."""

import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support import processes
from tests.support.prerequisites import REPOSITORY_ROOT, require_programs

_MOUNT_SCRIPT = 'mount -t tmpfs -o "size=$1m" tmpfs "$2" && echo mounted && read _'


@dataclass
class SmallDisk:
    path: Path
    """The mount point. Only `tokenbook` processes see the tmpfs there."""
    external_path: Path
    """The same file system, as the test's process reaches it."""
    size_mib: int
    command_prefix: list[str]
    """Runs a command in the namespace."""

    def fill(self, free_bytes=0):
        """Append to a file until the file system is full, then release `free_bytes` of it."""
        with (self.external_path / "filler").open("ab", buffering=0) as file:
            with pytest.raises(OSError, match="No space left on device"):  # noqa: PT012
                for _ in range(self.size_mib + 2):
                    file.write(bytes(2**20))
            file.truncate(file.tell() - free_bytes)

    def free_space(self):
        (self.external_path / "filler").unlink()


@contextmanager
def mount_small_disk(path, size_mib):
    """Until the block ends, each `tokenbook` process of `tests.support.processes` runs in the namespace."""
    require_programs("unshare", "nsenter")
    path.mkdir()
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT_SCRIPT, "sh", str(size_mib), path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if holder.stdout.readline() != "mounted\n":
            pytest.skip(f"needs permission to mount a tmpfs in a user namespace: {holder.stderr.read()}")
        prefix = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        prefix.append(f"--wdns={REPOSITORY_ROOT}")
        with patch.object(processes, "TOKENBOOK_COMMAND", [*prefix, *processes.TOKENBOOK_COMMAND]):
            yield SmallDisk(path, Path(f"/proc/{holder.pid}/root{path}"), size_mib, prefix)
