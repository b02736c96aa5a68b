import asyncio
import threading
from unittest.mock import Mock

import pytest
from clickhouse_connect.driver.exceptions import OperationalError

from tests.stream.usage_topic import fail_inserts
from tests.support.ledger import make_usage_event
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_stream.health import Health
from tokenbook_stream.ingestor import Ingestor
from tokenbook_stream.kafka.transport import Batch


def test_close_ends_the_retries_of_a_cancelled_batch(db, monkeypatch):
    """`asyncio.run` cancels the worker on Ctrl-C, without setting `stop`."""
    ensure_first_card(db)
    fail_inserts(monkeypatch, db, "usage_raw", OperationalError("down"))
    ingestor = Ingestor(db, Mock(), Mock(), Mock(), Health(), threading.Event())
    ingestor.assignment = Mock()
    batch = Batch([Fetch("usage", 0, [0], [make_usage_event().model_dump_json().encode()], 1)])
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(ingestor.store_batch(batch), 0.5))
    close_thread = threading.Thread(target=ingestor.close)
    close_thread.start()
    try:
        close_thread.join(30)
        assert not close_thread.is_alive()
    finally:
        ingestor.stop.set()
    assert not batch.stored.is_set()
