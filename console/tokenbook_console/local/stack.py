"""The worker and the console in one process, as the embedded engine requires."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tokenbook_console.api.context import Services
from tokenbook_console.garbage_collection import resume_collections
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.data_directory import DataDirectory, StackAddresses
from tokenbook_console.local.disk_guard import DiskGuard, LocalPublisher
from tokenbook_console.local.ledger import open_ledger, prepare_ledger
from tokenbook_console.local.ports import LOOPBACK, find_free_port, is_port_free
from tokenbook_console.local.settings import load_console_settings, load_kafka_settings, load_query_capacity
from tokenbook_console.publisher import Publisher
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import create_listener, serve_in_background
from tokenbook_ledger.access.tokens import TokenStore, generate_secret
from tokenbook_ledger.alerts.rule_file import RulesFile
from tokenbook_ledger.health.refusals import save_refusals_in_background
from tokenbook_ledger.rates.repricing import resume_revisions_in_background
from tokenbook_ledger.storage.disk import require_free_space
from tokenbook_stream.tasks.defaults import build_default_tasks
from tokenbook_stream.worker import Worker

_KAFKA_PORT = 9092


@dataclass(frozen=True)
class LocalStack:
    addresses: StackAddresses
    token: str
    services: Services
    worker_future: Future[None]
    disk_guard: DiskGuard | None

    def wait(self, stop: threading.Event, until: Callable[[], bool] | None = None) -> None:
        """Block until `stop` is set or `until()` is true. Raise if the worker fails, or the broker cannot restart."""
        while not (until and until()) and not stop.wait(0.05 if until else 1):
            if self.worker_future.done():
                self.worker_future.result()
            if self.disk_guard:
                self.disk_guard.check_disk()


@contextmanager
def start_stack(
    directory: DataDirectory, port: int, kafka: str | None, clickhouse: str | None, topic: str, rules: Path | None
) -> Iterator[LocalStack]:
    """Start the stack, with a local broker unless `kafka` is set and embedded ClickHouse unless `clickhouse` is."""
    if rules:
        RulesFile(rules)  # validates the file before the slow components start
    with ExitStack() as exit_stack:
        exit_stack.enter_context(directory.acquire_lock())
        require_free_space(directory.path)
        listener = exit_stack.enter_context(create_listener(LOOPBACK, port))
        token = _ensure_admin_token(directory)
        broker_port = previous.own_kafka_port if (previous := directory.read_addresses()) else None
        broker = None
        # In a shell that sends events to this stack, TOKENBOOK_KAFKA is the address of the stack's own broker.
        if kafka and kafka not in (f"{LOOPBACK}:{broker_port}", f"localhost:{broker_port}"):
            connection = load_kafka_settings(kafka)
        else:
            broker_port = broker_port or (_KAFKA_PORT if is_port_free(_KAFKA_PORT) else find_free_port())
            broker = exit_stack.enter_context(ApacheKafka(directory.path / "kafka", broker_port))
            connection = {"bootstrap.servers": broker.servers}
        db = exit_stack.enter_context(closing(open_ledger(directory, clickhouse)))
        prepare_ledger(db)
        capacity = load_query_capacity(db)

        exit_stack.enter_context(resume_revisions_in_background(db))
        worker = Worker(db, connection, topic, tasks=build_default_tasks(db, rules))
        executor = exit_stack.enter_context(ThreadPoolExecutor(1, "tokenbook-worker"))
        exit_stack.callback(worker.stop)
        worker_future = executor.submit(worker.run)
        publisher = LocalPublisher(connection, topic, directory.path) if broker else Publisher(connection, topic)
        exit_stack.callback(publisher.close)
        services = Services(
            db, publisher, TokenStore(db, token), worker.health, data_directory=directory.path, query_capacity=capacity
        )
        exit_stack.enter_context(save_refusals_in_background(db, services.refusals))
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        addresses = StackAddresses(url, connection["bootstrap.servers"], topic, broker_port)
        exit_stack.enter_context(directory.register_stack(addresses))
        exit_stack.enter_context(serve_in_background(create_app(services, for_owner=True), directory.create_listener()))
        exit_stack.enter_context(serve_in_background(create_app(services), listener))
        resume_collections()
        yield LocalStack(
            addresses, token, services, worker_future, DiskGuard(directory.path, db, broker, worker.health)
        )


def _ensure_admin_token(directory: DataDirectory) -> str:
    stored_token = directory.token_file.read_text("utf-8").strip() if directory.token_file.exists() else ""
    token = load_console_settings().token.strip() or stored_token or generate_secret()
    directory.write_private_file(directory.token_file, f"{token}\n")
    return token
