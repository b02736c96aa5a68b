import threading
import time
from concurrent.futures import ThreadPoolExecutor

import tokenbook
from tests.producers.events import make_event
from tests.support.processes import wait_until
from tokenbook import delivery
from tokenbook.delivery import writer


def test_an_event_is_shipped_without_a_flush_in_any_state_of_the_shipper(events_api, monkeypatch):
    monkeypatch.setattr("tokenbook.delivery.shipper.SEND_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr("tokenbook.delivery.shipper.ORPHAN_SCAN_INTERVAL_SECONDS", 3600)
    for count, pause_seconds in enumerate((0, 0, 0.01, 0.02, 0.06, 0), 1):
        time.sleep(pause_seconds)
        delivery.emit_event(make_event())
        wait_until(lambda count=count: len(events_api.lines) == count)


def test_invalid_events_never_raise(events_api):
    circular = make_event()
    circular["tags"] = circular
    for invalid_event in (None, {}, circular, make_event(tags={(1, 2): 3})):
        delivery.begin_call(invalid_event)
        delivery.emit_event(invalid_event)
    delivery.emit_event(make_event(model="cut \ud83d"))
    assert tokenbook.flush(60)
    assert [event.model for event in events_api.get_records()] == ["cut ?"]


def test_concurrent_writes_across_segments_lose_and_duplicate_nothing(events_api, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 20_000)

    def emit_events(_):
        for _ in range(500):
            event = make_event()
            delivery.begin_call(event)
            delivery.emit_event(event)
        return tokenbook.flush(60)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(emit_events, range(8)))
    delivery.stop_delivery()
    assert len(events_api.lines) == len(events_api.get_records()) == 4000


def test_flush_returns_while_other_threads_keep_writing(events_api):
    stop_writing = threading.Event()

    def emit_events():
        while not stop_writing.wait(0.0001):
            delivery.emit_event(make_event())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(emit_events)
        try:
            event_id = tokenbook.record("pinecone")
            assert tokenbook.flush(60)
            assert any(event_id.encode() in line for line in events_api.lines)
        finally:
            stop_writing.set()


def test_an_emit_may_interrupt_another_at_any_line(processes, events_api):
    """Simulates a finalizer or a signal handler during start-up, segment rotation and overflow."""
    result = processes.run_script("""
        from tokenbook.delivery import writer
        writer.SEGMENT_BYTES = 2000
        call_count = 0

        def create_tracer(target_line):
            line_count = 0

            def trace_line(frame, kind, argument):
                global call_count
                nonlocal line_count
                line_count += 1
                if line_count == target_line:
                    call_count += 1
                    emit_calls()
                return trace_line

            return trace_line

        for target_line in range(1, 700, 3):
            delivery.stop_delivery()
            sys.settrace(create_tracer(target_line))
            emit_calls()
            sys.settrace(None)
            call_count += 1
        print(call_count)
    """)
    assert int(result.stdout) > 300
    assert [event.status for event in events_api.get_records()] == ["ok"] * int(result.stdout)
    assert "metering failed" not in result.stderr
