from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal
from threading import Barrier

import pytest

from tests.support.ledger import make_usage_event
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.frames import build_event_frame
from tokenbook_ledger.pricing import timeline
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.storage import revisions


def test_a_ledger_without_a_card_suggests_migrate(db):
    with pytest.raises(UserError, match="tokenbook migrate"):
        timeline.load_timeline(db)


def test_concurrent_callers_store_the_first_card_once(db):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(timeline.ensure_first_card, [db] * 4))
    timeline.ensure_first_card(db)

    assert db.query_value("SELECT count() FROM rate_timeline") == 1
    loaded = timeline.load_timeline(db)
    assert timeline.load_timeline(db, loaded) is loaded
    assert price_events(build_event_frame([make_usage_event()]), loaded)["billed_cost_usd"][0] == Decimal("0.0035")


def test_exactly_one_concurrent_writer_claims_a_revision(db):
    timeline.ensure_first_card(db)
    first = timeline.load_timeline(db)
    barrier = Barrier(4)

    def append_concurrently(entry):
        barrier.wait()
        return timeline.append_entry(db, entry)

    with ThreadPoolExecutor(4) as pool:
        for revision in range(2, 8):
            entries = [replace(first.get_entry(1), revision=revision, kind="apply", actor=name) for name in "abcd"]
            is_appended = list(pool.map(append_concurrently, entries))
            assert sum(is_appended) == 1
            assert timeline.load_timeline(db, first).get_entry(revision) == entries[is_appended.index(True)]
    assert db.query_value("SELECT count() FROM rate_timeline") == 7


def test_the_deduplication_token_of_a_lost_row_does_not_block_the_timeline(db, monkeypatch):
    timeline.ensure_first_card(db)
    entry = replace(timeline.load_timeline(db).get_entry(1), revision=2, kind="apply")
    timeline.append_entry(db, entry)
    db.execute("ALTER TABLE rate_timeline DELETE WHERE revision = 2", settings={"mutations_sync": 2})
    monkeypatch.setattr(revisions, "_VISIBILITY_TIMEOUT_SECONDS", 0.1)

    assert timeline.append_entry(db, entry)
    assert timeline.load_timeline(db).revision == 2
