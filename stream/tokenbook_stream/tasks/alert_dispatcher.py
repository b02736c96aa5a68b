"""Runs each channel's deliveries in its own threads, so that an unresponsive channel delays no other."""

import threading
from collections.abc import Callable, Sequence

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.delivery import ChannelSender
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import Channel


class AlertDispatcher:
    """No method waits for a channel or queries ClickHouse."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._senders: dict[str, ChannelSender] = {}
        self._threads: dict[tuple[str, str], threading.Thread] = {}
        self._dispatch_lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return any(thread.is_alive() for thread in list(self._threads.values()))

    def set_channels(self, channels: Sequence[Channel]) -> None:
        """Also wake each sender, so that the next `dispatch_alerts` polls for its pending changes."""
        senders = {}
        for channel in channels:
            sender = senders[channel.name] = self._senders.get(channel.name) or ChannelSender(self._db, channel)
            sender.channel = channel
            sender.request_delivery()
        self._senders = senders

    def enqueue_unstored(self, change: Alert) -> None:
        for name, sender in self._senders.items():
            if name in change.channels:
                sender.unstored_changes.append(change)

    def dispatch_alerts(self) -> None:
        with self._dispatch_lock:
            for name, sender in self._senders.items():
                if sender.is_stored_due:
                    self._ensure_thread(name, sender.deliver_stored)
                if sender.is_unstored_due:
                    self._ensure_thread(name, sender.deliver_unstored)

    def _ensure_thread(self, channel_name: str, deliver: Callable[[], None]) -> None:
        thread = self._threads.get(key := (channel_name, deliver.__name__))
        if not (thread and thread.is_alive()):
            self._threads[key] = threading.Thread(target=deliver, name="tokenbook-alert-sender")
            self._threads[key].start()
