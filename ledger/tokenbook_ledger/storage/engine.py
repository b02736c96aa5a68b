"""Starts the embedded engine ahead of its first client. This module imports no database driver."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from urllib.parse import urlencode

ENGINE_OPTIONS = frozendict({"config-file": Path(__file__).with_name("embedded.xml")})


@contextmanager
def start_engine_in_background(directory: Path) -> Iterator[Callable[[], object]]:
    """Load the tables of `directory` without holding the GIL, and keep the engine running until the block exits.

    Yield a function that waits for the start. It does not raise: the first client of a `Database` reports a failure.
    """
    chdb = _import_chdb()
    with ThreadPoolExecutor(1, "tokenbook-engine") as executor:
        connection = executor.submit(chdb.connect, f"{directory.resolve()}?{urlencode(ENGINE_OPTIONS)}")
        try:
            yield lambda: wait([connection])
        finally:
            if not connection.exception():
                connection.result().close()


def _import_chdb() -> ModuleType:
    """Hide pyarrow, which doubles the import time. chDB uses it only for `record_batch`, which no driver calls."""
    if "pyarrow" in sys.modules:
        return import_module("chdb")
    sys.modules["pyarrow"] = None  # type: ignore[assignment]
    try:
        return import_module("chdb")
    finally:
        del sys.modules["pyarrow"]
