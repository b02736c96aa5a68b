"""Events are delivered however a process exits."""

import signal
import sys
import threading

import tokenbook
from tests.producers.events import deduplicate_records
from tests.support.processes import wait_until


def adopt_orphans():
    tokenbook.init()
    assert tokenbook.flush(60)


def test_100_of_100_arrive_after_sigkill(processes, read_kafka_records, journal):
    processes.run_script("tokenbook.init(); emit_calls(100); kill_self()", status=-signal.SIGKILL)
    adopt_orphans()
    assert [event.billed_input_tokens for event in deduplicate_records(read_kafka_records())] == [7] * 100
    assert [path.name for path in journal.glob("*/*")] == ["destination"]


def test_a_normal_exit_delivers_each_event_once_and_removes_the_journal(processes, read_kafka_records, journal):
    result = processes.run_script("tokenbook.init(service='api'); emit_calls(100)")
    assert len(read_kafka_records()) == 100
    assert {event.service for event in deduplicate_records(read_kafka_records())} == {"api"}
    assert (result.stderr, [path.name for path in journal.glob("*/*")]) == ("", ["destination"])


def test_ctrl_c_during_the_first_call_keeps_its_exit_status(processes, read_kafka_records):
    code = """
        import sys, time
        tokenbook.init()
        start_call()
        for _ in range(2000):
            if not hasattr(sys.modules.get("tokenbook.delivery.to_kafka"), "KafkaSink"):
                time.sleep(0.01)
        raise KeyboardInterrupt
    """
    processes.run_script(code, status=-signal.SIGINT)
    assert len(read_kafka_records()) == 1


def test_a_call_in_flight_at_a_crash_is_reported_after_its_segment_is_deleted(processes, events_api):
    code = """
        event = start_call(tenant="acme")
        print(event["event_id"], event["ts"], flush=True)
        emit_calls(1500)
        assert tokenbook.flush(60)
        kill_self()
    """
    event_id, ts = processes.run_script(code, status=-9, TOKENBOOK_JOURNAL_MAX_MB="1").stdout.split()
    adopt_orphans()
    (placeholder,) = [event for event in events_api.get_records() if event.status != "ok"]
    assert str(placeholder.event_id) == event_id
    assert placeholder.ts.isoformat(timespec="milliseconds") == ts.replace("Z", "+00:00")
    assert (placeholder.tenant, placeholder.status) == ("acme", "error")
    assert (placeholder.error_type, placeholder.usage_state) == ("process_died", "missing")
    assert len(events_api.lines) == 1501


def test_calls_open_at_exit_or_made_by_exit_handlers_arrive(processes, events_api):
    script = processes.write_script("""
        tokenbook.init()
        start_call(step="never ends")
        closing = start_call(step="closed at exit")
        delivery.register_exit_callback(lambda: 1 / 0)
        delivery.register_exit_callback(lambda: delivery.emit_event(closing | {"status": "cancelled"}))
    """)
    script.write_text("import atexit; atexit.register(lambda: emit_calls(step='late'))\n" + script.read_text())
    processes.wait_for_exit(processes.spawn(sys.executable, script))
    assert {event.step: event.status for event in events_api.get_records()} == {
        "never ends": "error",
        "closed at exit": "cancelled",
        "late": "ok",
    }
    assert len(events_api.lines) == 3


def test_a_live_journal_is_never_adopted(processes, events_api):
    service = processes.start_script("""
        event = start_call()
        wait_for_resume()
        delivery.emit_event(event | {"status": "ok"})
    """)
    adopt_orphans()
    assert events_api.lines == []
    processes.wait_for_exit(service)
    assert len(events_api.lines) == 1


def test_a_running_process_adopts_orphans_without_a_flush(processes, events_api, monkeypatch):
    monkeypatch.setattr("tokenbook.delivery.shipper.ORPHAN_SCAN_INTERVAL_SECONDS", 0.1)
    adopt_orphans()
    processes.run_script("start_call(); kill_self()", status=-9)
    wait_until(lambda: events_api.lines)


def test_a_journal_is_not_shipped_to_another_destination(processes, read_kafka_records, topic):
    processes.run_script("start_call(); kill_self()", status=-9)
    tokenbook.init(topic=f"{topic}.other")
    assert tokenbook.flush(60)
    assert read_kafka_records() == []
    adopt_orphans()
    assert len(read_kafka_records()) == 1


def test_exit_does_not_wait_for_a_kafka_that_is_down_and_logs_one_line(processes, closed_port_address, journal):
    code = """
        import tokenbook.delivery.shipper
        delivery.EXIT_TIMEOUT_SECONDS = tokenbook.delivery.shipper.STALL_TIMEOUT_SECONDS = 3600
        emit_calls(10)
    """
    (line,) = processes.run_script(code, TOKENBOOK_KAFKA=closed_port_address).stderr.splitlines()
    assert line.startswith(f"tokenbook: cannot deliver to kafka://{closed_port_address}/tokenbook.usage")
    assert "refused" in line
    assert len(list(journal.glob("*/*.log"))) == 1


def test_exit_does_not_wait_for_a_destination_that_hangs(processes, events_api):
    may_respond = threading.Event()
    events_api.status_override = lambda body: may_respond.wait(200) and 503
    code = """
        from tokenbook.delivery import shipper, to_api
        delivery.EXIT_TIMEOUT_SECONDS = to_api.TIMEOUT_SECONDS = 3600
        shipper.STALL_TIMEOUT_SECONDS = 0.1
        emit_calls()
    """
    processes.run_script(code)
    assert events_api.requests == []
    may_respond.set()


def test_a_signal_that_the_host_has_blocked_stays_pending(processes, read_kafka_records):
    processes.run_script("""
        emit_calls()
        assert tokenbook.flush(60)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
    """)
    assert len(read_kafka_records()) == 1
