"""Background loops that run for the duration of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_in_background(
    run_loop: Callable[[threading.Event], object], name: str, join_timeout_seconds: float | None = None
) -> Iterator[None]:
    """`run_loop` runs on a daemon thread, and must return once its argument is set."""
    stop = threading.Event()
    thread = threading.Thread(target=run_loop, args=(stop,), name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(join_timeout_seconds)
