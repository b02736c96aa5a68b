"""Real SDK calls, the tap, the journal, Kafka, the Faust worker and ClickHouse, against the provider's own ledger."""

from decimal import Decimal

import pytest

import tokenbook
from tests.support.kafka import fetch_committed_offsets, fetch_end_offsets, produce_records, read_topic
from tests.support.ledger import query_ledger_totals, seal_cold_hours
from tests.support.processes import start_worker_thread, wait_until
from tokenbook import delivery
from tokenbook_console.demo import traffic
from tokenbook_console.demo.comparison import SERVICE, compare_with_bill
from tokenbook_console.demo.provider import FakeProvider

ANSWER_COUNT = 48


@pytest.fixture
def servers(request, topic, tmp_path):
    """Initialize the producer, and yield the bootstrap servers of its broker."""
    servers = request.getfixturevalue(request.param).servers
    tokenbook.init(service=SERVICE, kafka=servers, topic=topic, journal=tmp_path)
    yield servers
    delivery.stop_delivery()
    tokenbook.attribution.set_default_labels(None, None, None)


@pytest.mark.parametrize("servers", ["builtin_broker", "apache_kafka"], indirect=True)
def test_ledger_matches_the_bill_before_and_after_duplicate_delivery(servers, topic, unmerged_db):
    db = unmerged_db

    def assert_ledger_matches_bill():
        wait_until(lambda: fetch_committed_offsets(servers, topic, topic) == fetch_end_offsets(servers, topic))
        rows_by_key, total = compare_with_bill(db, bill)
        assert [key for key, row in rows_by_key.items() if not row.matches] == []
        cancelled = [entry for entry in bill if entry.status == "cancelled"]
        assert total.missing_usage_calls == sum(entry.reported_tokens is None for entry in cancelled) > 0
        assert total.partial_usage_calls == sum(entry.reported_tokens is not None for entry in cancelled) > 0
        rows = db.query_rows("SELECT request_id, billed_cost_usd FROM usage_events WHERE category = 'model'")
        costs = {entry.request_id: entry.reported_cost_usd if entry.reported_tokens else None for entry in bill}
        assert dict(row.values() for row in rows) == costs
        assert query_ledger_totals(db) == (
            len(bill) + ANSWER_COUNT,
            total.reported_usd + ANSWER_COUNT * Decimal(traffic.SEARCH_COST_USD),
        )

    with start_worker_thread(db, servers, topic, group=topic):
        with FakeProvider() as provider:
            traffic.send_traffic(provider.url, answer_count=ANSWER_COUNT, seed=7)
            bill = provider.ledger
        assert tokenbook.flush(60)
        assert_ledger_matches_bill()
        seal_cold_hours(db, 0)
        raw_row_count = db.query_value("SELECT count() FROM usage_raw")
        produce_records(servers, topic, [(message.key(), message.value()) for message in read_topic(servers, topic)])
        assert_ledger_matches_bill()
        assert db.query_value("SELECT count() FROM usage_raw") >= 2 * raw_row_count
