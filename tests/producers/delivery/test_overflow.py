import shutil

import tokenbook
from tests.producers.events import make_event
from tokenbook import delivery
from tokenbook.delivery import overflow
from tokenbook_schemas.notices import Drop


def summarize_records(api):
    drops = [record for record in api.get_records() if isinstance(record, Drop)]
    return len(api.get_records()) - len(drops), drops


def test_without_a_writable_directory_events_are_sent_from_memory(events_api, journal, caplog):
    journal.write_text("a file, where the directory should be")
    for _ in range(50):
        delivery.emit_event(make_event())
    assert tokenbook.flush(60)
    assert summarize_records(events_api) == (50, [])
    assert caplog.text.count("cannot write the journal") == 1


def test_events_beyond_the_journal_and_memory_limits_are_reported_as_drops(events_api, monkeypatch, caplog):
    monkeypatch.setenv("TOKENBOOK_JOURNAL_MAX_MB", "1")
    monkeypatch.setattr(overflow, "MAX_BUFFER_BYTES", 50_000)
    events_api.status = 503
    tokenbook.init(service="api")
    for _ in range(2000):
        delivery.emit_event(make_event(tenant="x" * 500, feature="x" * 400))
    events_api.status = 200
    assert not tokenbook.flush(60)
    delivered_count, drops = summarize_records(events_api)
    assert 700 < delivered_count < 1100
    assert delivered_count + sum(drop.count for drop in drops) == 2000
    assert {(drop.reason, drop.service) for drop in drops} == {("journal_full", "api")}
    assert caplog.text.count("dropping events") == 1
    delivery.emit_event(make_event())
    assert tokenbook.flush(60)


def test_buffered_events_lost_in_a_crash_are_reported_by_the_adopter(processes, events_api):
    events_api.status = 503
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for _ in range(500):
            tokenbook.record("pinecone", cost_usd=1)
        kill_self()
    """
    processes.run_script(code, status=-9)
    events_api.status = 200
    tokenbook.init()
    assert tokenbook.flush(60)
    delivered_count, drops = summarize_records(events_api)
    assert delivered_count > 0
    assert delivered_count + sum(drop.count for drop in drops if drop.reason == "journal_full") == 500


def test_a_disk_that_fills_in_mid_write_loses_nothing_while_the_destination_is_up(processes, events_api):
    processes.run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        calls = [start_call() for _ in range(300)]
        for event in calls:
            delivery.emit_event(event | {"status": "ok"})
    """)
    assert [record.status for record in events_api.get_records()] == ["ok"] * 300


def test_a_directory_deleted_under_a_live_process_is_recreated(events_api, journal):
    for _ in range(2):
        delivery.emit_event(make_event())
        assert tokenbook.flush(60)
        assert list(journal.glob("*/*.log"))
        shutil.rmtree(journal)
        delivery.emit_event(make_event())
        assert tokenbook.flush(60)
    assert summarize_records(events_api) == (4, [])
