import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

DISPLAY_DELAY_S = 0.5
LOG_INTERVAL_S = 10.0


@contextmanager
def show_progress(message: str | Callable[[], str]) -> Iterator[None]:
    """On a terminal, update one line after `DISPLAY_DELAY_S`. Otherwise, print a line every `LOG_INTERVAL_S`."""
    started_at, done = time.monotonic(), threading.Event()

    def format_status() -> str:
        return f"{message() if callable(message) else message}, {time.monotonic() - started_at:.0f} s"

    def log_periodically() -> None:
        while not done.wait(LOG_INTERVAL_S):
            print(format_status(), file=sys.stderr, flush=True)

    def update_line() -> None:
        if not done.wait(DISPLAY_DELAY_S):
            console = Console(stderr=True)
            with Live(
                get_renderable=lambda: Text(format_status()), console=console, transient=True, redirect_stdout=False
            ):
                done.wait()

    thread = threading.Thread(target=update_line if sys.stderr.isatty() else log_periodically, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
