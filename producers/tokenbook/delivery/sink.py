"""The interface between the shipper and a destination."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tokenbook.delivery.frames import Record


class SendResult(NamedTuple):
    failed: list[Record]
    """Retriable failures."""
    rejected: list[Record]
    """Rejected because of their content, or because of the batch that they were in."""
    reason: str = ""


class Sink(Protocol):
    def send(self, records: list[Record], on_wait: Callable[[str | None], None]) -> SendResult:
        """Block until each record has a result. A long wait calls `on_wait`, which may raise, with any known reason."""

    def on_idle(self) -> None:
        """Called every few seconds while there is nothing to send."""

    def close(self) -> None: ...
