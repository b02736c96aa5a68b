"""The data directory of `tokenbook up`, and the registry in which other commands find it."""

import fcntl
import json
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenbook_ledger.errors import UserError

_MAX_SOCKET_PATH_BYTES = 100


def get_default_data_directory() -> DataDirectory:
    return DataDirectory(Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "tokenbook" / "data")


def list_running_data_directories() -> list[DataDirectory]:
    directories = {DataDirectory(link.resolve()) for link in _get_registry_directory().glob("*")}
    return sorted(filter(DataDirectory.is_running, directories), key=lambda directory: directory.path)


def _get_registry_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tokenbook" / "stacks"


@dataclass(frozen=True)
class StackAddresses:
    url: str
    kafka: str
    topic: str
    own_kafka_port: int | None
    """The port of the stack's own broker. Reused after a restart, because producers' journals are bound to it."""


@dataclass(frozen=True)
class DataDirectory:
    path: Path

    @property
    def clickhouse_directory(self) -> Path:
        return self.path / "clickhouse"

    @property
    def token_file(self) -> Path:
        return self.path / "token"

    def read_addresses(self) -> StackAddresses | None:
        """Return the addresses of the most recent start."""
        file = self.path / "stack.json"
        return StackAddresses(**json.loads(file.read_text("utf-8"))) if file.exists() else None

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory and set its mode to 0700: anyone who can enter it can use the owner's socket."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            is_shared = self.path.stat().st_mode & stat.S_ISVTX
            if is_shared or self.path.resolve() == Path(os.path.expanduser("~")).resolve():
                raise UserError(f"{self.path} has other uses, and would be made private. Specify a subdirectory.")
            self.path.chmod(0o700)
            lock_file = (self.path / "lock").open("wb")
        except OSError as error:
            raise UserError(f"Cannot store data in {self.path}: {error.strerror}.") from error
        with lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another Tokenbook process is using {self.path}.") from None
            yield

    def write_private_file(self, file: Path, text: str) -> None:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self.path, delete=False) as temp_file:
            temp_file.write(text)
        os.replace(temp_file.name, file)

    @contextmanager
    def register_stack(self, addresses: StackAddresses) -> Iterator[None]:
        self.write_private_file(self.path / "stack.json", json.dumps(asdict(addresses)))
        link = _get_registry_directory() / addresses.url.rpartition(":")[2]
        with suppress(OSError):  # without a writable home directory, other commands need --data
            link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(self.path.resolve())
        try:
            yield
        finally:
            with suppress(OSError):
                link.unlink()

    @contextmanager
    def create_short_socket_path(self) -> Iterator[str]:
        """Yield a short path to the owner's socket: a Unix socket path is limited to about 100 bytes."""
        if len(os.fsencode(path := self.path.resolve() / "owner.sock")) < _MAX_SOCKET_PATH_BYTES:
            yield str(path)  # needs no space in /tmp, which may be full
            return
        with tempfile.TemporaryDirectory(prefix="tb", dir="/tmp") as temp_directory:
            Path(temp_directory, "d").symlink_to(self.path.resolve())
            yield f"{temp_directory}/d/owner.sock"

    def create_listener(self) -> socket.socket:
        """Call with the lock held."""
        with self.create_short_socket_path() as path:
            Path(path).unlink(missing_ok=True)
            listener = socket.create_server(path, family=socket.AF_UNIX)
            os.chmod(path, 0o600)
            return listener

    def is_running(self) -> bool:
        with self.create_short_socket_path() as path, socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(path) == 0
