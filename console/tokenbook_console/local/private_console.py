"""A console for one command, when none is running."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from pathlib import Path

from tokenbook_console.api.context import Services
from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_console.local.ledger import open_ledger, require_embedded_engine
from tokenbook_console.local.settings import load_console_settings, load_kafka_settings, load_query_capacity
from tokenbook_console.publisher import Publisher
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import serve_in_background
from tokenbook_ledger.access.tokens import TokenStore
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.engine import start_engine_in_background
from tokenbook_ledger.storage.migrate import require_migrated

_MODULES_TO_PRELOAD = ("clickhouse_connect", "httpx2", "uvicorn", "tokenbook_console.api.context")
"""Every command needs these. They are imported while the embedded engine loads its tables."""


@contextmanager
def start_private_console(directory: DataDirectory | None, clickhouse: str | None) -> Iterator[DataDirectory]:
    """Serve a stopped stack's `directory`, or the server at `clickhouse`. Yield the directory of the socket."""
    with ExitStack() as exit_stack:
        if directory and not clickhouse:
            if not directory.clickhouse_directory.exists():
                hint = "Start `tokenbook up`, or pass --data, --url or --clickhouse."
                raise UserError(f"There is no ledger in {directory.path}. {hint}")
            exit_stack.enter_context(directory.acquire_lock())
            require_embedded_engine(directory)
            wait_for_engine = exit_stack.enter_context(start_engine_in_background(directory.clickhouse_directory))
            for module in _MODULES_TO_PRELOAD:
                import_module(module)
            wait_for_engine()
        db = exit_stack.enter_context(closing(open_ledger(directory, clickhouse)))
        require_migrated(db)
        addresses = directory.read_addresses() if directory else None
        kafka, topic = (addresses.kafka, addresses.topic) if addresses else (None, load_console_settings().topic)
        publisher = exit_stack.enter_context(closing(Publisher(load_kafka_settings(kafka), topic)))
        socket_directory = DataDirectory(Path(exit_stack.enter_context(tempfile.TemporaryDirectory())))
        path, capacity = directory.path if directory and db.embedded else None, load_query_capacity(db)
        services = Services(db, publisher, TokenStore(db), data_directory=path, query_capacity=capacity)
        app = create_app(services, for_owner=True, lazy_routers=True)
        exit_stack.enter_context(serve_in_background(app, socket_directory.create_listener()))
        yield socket_directory
