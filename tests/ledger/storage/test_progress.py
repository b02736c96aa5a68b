from datetime import timedelta

from tests.support.ledger import DEFAULT_TIMESTAMP
from tokenbook_ledger.storage.progress import ProgressRecorder, load_freshness


def test_data_through_is_the_last_timestamp_whose_records_are_all_stored(db):
    recorder = ProgressRecorder(db, "usage")
    timestamps = [DEFAULT_TIMESTAMP + timedelta(seconds=seconds) for seconds in range(5)]
    offsets = [(0, 10), (5, 20), (12, 30), (12, 40), (40, 40)]
    history = []
    for now, (stored_offset, end_offset) in zip(timestamps, offsets, strict=True):
        recorder.record_offsets(now, {0: stored_offset, 1: 7}, {0: end_offset, 1: 7})
        freshness = load_freshness(db)
        history.append((freshness.data_through, freshness.lag_records))
    assert history == [(None, 10), (None, 15), (timestamps[0], 18), (timestamps[0], 28), (timestamps[4], 0)]


def test_a_retired_topic_does_not_affect_data_through(db):
    later = DEFAULT_TIMESTAMP + timedelta(days=2)
    for topic, now in (("old", DEFAULT_TIMESTAMP), ("new", later)):
        ProgressRecorder(db, topic).record_offsets(now, {0: 1}, {0: 1})
    assert load_freshness(db).data_through == later


def test_a_partition_that_no_worker_reads_pins_data_through_indefinitely(db):
    recorder = ProgressRecorder(db, "usage")
    recorder.record_offsets(DEFAULT_TIMESTAMP, {0: 1}, {0: 1})
    for days in (1, 3):
        recorder.record_offsets(DEFAULT_TIMESTAMP + timedelta(days=days), {0: 1}, {0: 1, 1: 5})
    assert (load_freshness(db).data_through, load_freshness(db).lag_records) == (DEFAULT_TIMESTAMP, 5)
