import random
from collections import defaultdict
from datetime import timedelta
from uuid import UUID

import polars as pl

from tests.support.ledger import DEFAULT_TIMESTAMP
from tokenbook_ledger.frames import TIME
from tokenbook_ledger.ingestion import hash_index
from tokenbook_ledger.ingestion.event_times import RESEND_WINDOW, EventTimeIndex, hash_event_ids


def build_entries(pairs):
    """Each pair is a hash and the minutes after `DEFAULT_TIMESTAMP`."""
    rows = [(id_hash, DEFAULT_TIMESTAMP + timedelta(minutes=minutes)) for id_hash, minutes in pairs]
    return pl.DataFrame(rows, {"id_hash": pl.UInt64, "ts": TIME}, orient="row")


def test_workers_find_every_resent_id_whether_their_cache_is_warm_expired_or_full(db, monkeypatch):
    rng, timestamps_by_hash, resent_count = random.Random(0), defaultdict(set), 0
    workers = [EventTimeIndex(db) for _ in range(3)]
    for batch_index in range(28):
        monkeypatch.setattr(hash_index, "_MAX_CACHED_ENTRIES", 10 if batch_index % 13 == 12 else 10_000)
        monkeypatch.setattr(hash_index, "_CACHE_TTL_SECONDS", 0 if batch_index == 12 else 3600)
        start_minutes = rng.randrange(300)
        pairs = [(rng.randrange(300) << 55, start_minutes + rng.randrange(70)) for _ in range(rng.randrange(1, 60))]
        entries = build_entries(pairs)
        for id_hash, ts in entries.rows():
            timestamps_by_hash[id_hash].add(ts)
        expected = {
            id_hash
            for id_hash, ts in entries.rows()
            if any(timedelta() < abs(ts - other) <= RESEND_WINDOW for other in timestamps_by_hash[id_hash])
        }
        assert expected <= set(rng.choice(workers).add_entries(entries))
        resent_count += len(expected)
    assert resent_count > 150


def test_a_batch_loads_only_new_rows_and_an_exact_duplicate_needs_no_search(db, monkeypatch):
    worker, other_worker = EventTimeIndex(db), EventTimeIndex(db)
    worker.add_entries(build_entries((id_hash, 0) for id_hash in range(1000)))
    other_worker.add_entries(build_entries([(1000, 0)]))
    query_frame, frames = db.query_frame, []
    monkeypatch.setattr(db, "query_frame", lambda *arguments: frames.append(query_frame(*arguments)) or frames[-1])
    assert set(worker.add_entries(build_entries([(1, 0), (2, 1), (1000, 1), (1001, 1)]))) == {2, 1000}
    assert [frame["id_hashes"].to_list() for frame in frames] == [[[1000]]]


def test_the_stored_hash_is_stable_and_separates_sequential_ids():
    event_ids = [str(UUID(int=number << shift)) for shift in (0, 100) for number in range(1, 9999)]
    hashes = hash_event_ids(pl.Series(event_ids))
    assert (hashes[0], hashes.n_unique()) == (14631027754499489513, len(hashes))
