from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest
from clickhouse_connect.driver.exceptions import OperationalError

from tokenbook_ledger.health.refusals import (
    MAX_KEYS_PER_HOUR,
    MAX_UNSAVED_HOURS,
    OTHER_TOKENS,
    RefusalCounter,
    RefusalKey,
    save_refusals_in_background,
)

KEY = RefusalKey("/v1/events", 422, "invalid_event", "ts", "checkout")
NOW = datetime.now(UTC)  # the table's TTL uses the real clock
SINCE = NOW - timedelta(days=7)


def count_requests(counter, db):
    return sum(row.requests for row in counter.query_counts(db, SINCE))


def test_consoles_agree_across_hours_restarts_and_a_repeated_insert(db):
    first, second = RefusalCounter(), RefusalCounter()
    for hours in (3, 2, 1, 0):
        first.count_refusal(KEY, NOW - timedelta(hours=hours))
    with save_refusals_in_background(db, second):
        second.count_refusal(KEY, NOW)
    assert (count_requests(first, db), count_requests(second, db)) == (5, 1)

    def insert_and_fail(table, rows):
        db.insert_rows(table, rows)
        raise OperationalError("the response was lost")

    with pytest.raises(OperationalError):
        first.save_counts(Mock(insert_rows=insert_and_fail))
    first.count_refusal(KEY, NOW)
    first.save_counts(db)
    assert [count_requests(counter, db) for counter in (first, second, RefusalCounter())] == [6, 6, 6]


def test_a_flood_is_one_bounded_insert_with_an_exact_total():
    counter, db = RefusalCounter(), Mock()
    for index in range(2000):
        counter.count_refusal(KEY._replace(token=f"token-{index}"), NOW)
    counter.save_counts(db)
    counter.save_counts(db)
    rows, repeated_rows = (call.args[1] for call in db.insert_rows.call_args_list)
    assert (len(rows), sum(row["requests"] for row in rows), repeated_rows) == (MAX_KEYS_PER_HOUR + 1, 2000, [])
    assert rows[-1]["token"] == OTHER_TOKENS


def test_memory_is_bounded_while_nothing_can_be_saved():
    counter = RefusalCounter()
    for hours in range(100, 0, -1):
        counter.count_refusal(KEY, NOW - timedelta(hours=hours))
    assert count_requests(counter, None) == MAX_UNSAVED_HOURS
