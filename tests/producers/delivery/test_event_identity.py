import random
import uuid
from datetime import UTC, datetime, timedelta

from tokenbook.delivery import format_current_time, generate_id


def test_ids_are_uuid4_whatever_the_seed():
    state, ids = random.getstate(), set()
    for _ in range(500):
        random.setstate(state)
        ids.add(generate_id())
    assert len(ids) == 500
    assert all(str(uuid.UUID(text, version=4)) == text for text in ids)


def test_the_current_time_is_utc_with_millisecond_precision():
    before, text, after = datetime.now(UTC), format_current_time(), datetime.now(UTC)
    assert len(text) == len("2026-01-01T00:00:00.000Z")
    assert before - timedelta(milliseconds=1) <= datetime.fromisoformat(text) <= after
