"""One Apache Kafka broker in KRaft mode, on loopback, with its data in a directory."""

import fcntl
import shutil
import time
import uuid
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, Self

from tokenbook_console.local.child import ChildProcess
from tokenbook_console.local.kafka_install import ensure_kafka_jars
from tokenbook_console.local.ports import LOOPBACK, find_free_port, is_port_free
from tokenbook_ledger.errors import UserError

_START_TIMEOUT_SECONDS = 300
_STOP_TIMEOUT_SECONDS = 30
_READY_LOG_MESSAGE = b"Kafka Server started"

_JVM_OPTIONS = (
    "-Xms128m",
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    "-Dlog4j2.configurationFile=log4j2.properties",
)

_DEFAULT_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "log.dirs": "data",  # relative, so that the directory can be moved
    "num.partitions": "4",
    "offsets.topic.num.partitions": "1",
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "500",
    # There is no replica, and producers delete what Kafka acknowledges: flush before each acknowledgement.
    "log.flush.interval.messages": "1",
    "log.segment.bytes": str(128 * 2**20),
    "log.retention.hours": str(30 * 24),
    "offsets.retention.minutes": str(365 * 24 * 60),
    "log.cleaner.dedupe.buffer.size": str(8 * 2**20),
    # A single voter needs no election delay, and the broker is unfenced at its next heartbeat.
    "controller.quorum.election.timeout.ms": "100",
    "broker.heartbeat.interval.ms": "250",
    "broker.session.timeout.ms": "2000",  # a start after SIGKILL waits this long for the old session to expire
    "num.network.threads": "2",
    "num.io.threads": "4",
}


class ApacheKafka:
    """A broker whose records persist across `stop()` or `kill()` and `start()`. It exits with its parent process.

    `properties` override the default broker properties. `listeners` maps each additional security protocol to a
    loopback port, such as `{"SASL_SSL": 9093}`.
    """

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        *,
        properties: Mapping[str, str] | None = None,
        listeners: Mapping[str, int] | None = None,
    ) -> None:
        self.directory = directory.absolute()
        self.log_file = self.directory / "kafka.log"
        self.port = port or find_free_port()
        self.servers = f"{LOOPBACK}:{self.port}"
        self._listeners = {"PLAINTEXT": self.port, **(listeners or {})}
        self._properties = {**_DEFAULT_PROPERTIES, **(properties or {})}
        self._jvm: ChildProcess | None = None
        self._lock_file: BinaryIO | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_alive(self) -> bool:
        return self._jvm is not None and self._jvm.is_alive

    @property
    def pid(self) -> int | None:
        return self._jvm.pid if self._jvm else None

    def start(self) -> None:
        """Block until the broker is ready. On failure, raise `UserError` and leave no process running."""
        if self.is_alive:
            return
        self.kill()
        java = ["java", *_JVM_OPTIONS, "-cp", str(ensure_kafka_jars() / "*")]
        for port in self._listeners.values():
            if not is_port_free(port):
                raise UserError(f"Kafka cannot listen on {LOOPBACK}:{port}: the port is in use. Free it or change it.")
        try:
            self._lock_directory()
            if not (self.directory / "data").exists():
                self._format_storage(java)
            self._jvm = ChildProcess([*java, "kafka.Kafka", self._write_properties()], self.directory, self.log_file)
            self._wait_until_ready(self._jvm)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        if self._jvm:
            self._jvm.stop(_STOP_TIMEOUT_SECONDS)
        self.kill()

    def kill(self) -> None:
        if self._jvm:
            self._jvm.kill()
        if self._lock_file:
            self._lock_file.close()
        self._jvm = self._lock_file = None

    def _lock_directory(self) -> None:
        """Kafka acquires its own lock only after its controller has written to the directory."""
        self.directory.mkdir(parents=True, exist_ok=True)
        self._lock_file = (self.directory / "kafka.lock").open("wb")
        try:
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            raise UserError(f"Another process is running Kafka in {self.directory}. Stop it first.") from None
        if self.log_file.exists():
            self.log_file.replace(self.directory / "kafka.log.previous")
        shutil.copyfile(Path(__file__).with_name("kafka-log4j2.properties"), self.directory / "log4j2.properties")

    def _format_storage(self, java: list[str]) -> None:
        """Format a staging directory and rename it, so that an interruption leaves no partial data directory."""
        staging_directory = self.directory / "formatting"
        shutil.rmtree(staging_directory, ignore_errors=True)
        cluster_id = urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        config = self._write_properties({"log.dirs": staging_directory.name})
        arguments = ["format", f"--cluster-id={cluster_id}", f"--config={config}"]
        tool = ChildProcess([*java, "kafka.tools.StorageTool", *arguments], self.directory, self.log_file)
        if not tool.wait_for_success():
            raise UserError(f"Kafka could not prepare {self.directory}.\n{tool.read_log_tail()}")
        staging_directory.rename(self.directory / "data")

    def _write_properties(self, overrides: Mapping[str, str] | None = None) -> str:
        # A static voter list is not stored with the data, so the controller can use a new port on each start.
        controller = f"{LOOPBACK}:{find_free_port()}"
        listeners = ",".join(f"{name}://{LOOPBACK}:{port}" for name, port in self._listeners.items())
        protocols = ",".join(f"{name}:{name}" for name in self._listeners)
        properties = {
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": f"CONTROLLER:PLAINTEXT,{protocols}",
            "controller.quorum.voters": f"1@{controller}",
            **self._properties,
            **(overrides or {}),
        }
        file = self.directory / "server.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()), encoding="utf-8")
        return file.name

    def _wait_until_ready(self, jvm: ChildProcess) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while _READY_LOG_MESSAGE not in self.log_file.read_bytes():
            if not jvm.is_alive:
                raise UserError(f"Kafka stopped while starting.\n{jvm.read_log_tail()}")
            if time.monotonic() > deadline:
                raise UserError(f"Kafka did not start within {_START_TIMEOUT_SECONDS} seconds.\n{jvm.read_log_tail()}")
            time.sleep(0.05)
