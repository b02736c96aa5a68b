"""A signal or `os._exit` ends a process. No other process adopts its journal."""

import signal
import socket
import subprocess
import sys
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from tests.producers.events import deduplicate_records
from tests.support.processes import wait_until

# Without a flush, the shipper never sends a batch.
INIT = """
from tokenbook.delivery import shipper
shipper.SEND_INTERVAL_SECONDS = 8e9  # the next send time is centuries away
def init():
    tokenbook.init()
    assert tokenbook.flush(60)
"""
BLOCK_IN_C = """
import ctypes, threading
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_mutex_init(mutex, None), libc.pthread_mutex_lock(mutex)
threading.Timer(0.05, print, ["paused"], {"flush": True}).start()
libc.pthread_mutex_lock(mutex)
"""
DELIVERED = {("ok", None): 10, ("error", "process_died"): 1}


def count_outcomes(events_api):
    return Counter((event.status, event.error_type) for event in events_api.get_records())


def run_script(processes, code, status=0, **env):
    return processes.run_script(INIT + dedent(code), status, **env)


def start_script(processes, code, **env):
    return processes.start_script(INIT + dedent(code), **env)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_the_default_action_follows_a_flush(processes, events_api, signal_number):
    code = f"""
        import atexit
        atexit.register(print, "atexit ran")
        signal.signal({signal_number}, signal.SIG_DFL)
        init(); emit_calls(10); start_call()
        os.kill(os.getpid(), {signal_number})
        print("continued", flush=True)
    """
    result = run_script(processes, code, -signal_number)
    assert (result.stdout, result.stderr, count_outcomes(events_api)) == ("", "", DELIVERED)


@pytest.mark.parametrize(
    ("ending", "status"), [("1 / 0", 1), ("raise KeyboardInterrupt", -signal.SIGINT), ("os._exit(3)", 3)]
)
def test_the_exit_status_is_unchanged(processes, read_kafka_records, ending, status):
    run_script(processes, f"init(); emit_calls(10); {ending}", status)
    assert len(read_kafka_records()) == 10


def test_tapped_calls_in_flight_are_reported_and_no_thread_starts_another(processes, events_api):
    code = """
        import threading, httpx2
        init()
        def iter_chunks():
            yield b'data: {"choices": [{"index": 0, "delta": {"content": "Hello there"}}]}\\n\\n'
        def respond(request):
            if b"stream" in request.content:
                return httpx2.Response(200, content=iter_chunks(), headers={"content-type": "text/event-stream"})
            if b"slow" in request.content:
                request_received.set()
                time.sleep(600)
            os.write(1, b".")
            time.sleep(0.001)
            return httpx2.Response(200, json={"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})
        def send(model, **fields):
            body = {"model": model, "messages": [], **fields}
            request = client.build_request("POST", "http://127.0.0.1/v1/chat/completions", json=body)
            return client.send(request, stream=bool(fields))
        def send_forever():
            while send("loop"):
                loop_started.set()

        client = httpx2.Client(transport=httpx2.MockTransport(respond))
        request_received, loop_started = threading.Event(), threading.Event()
        next(chunks := send("open", stream=True).iter_raw())
        threading.Thread(target=send, args=["slow"]).start()
        threading.Thread(target=send_forever).start()
        request_received.wait(), loop_started.wait()
        signal.raise_signal(signal.SIGTERM)
    """
    request_count = len(run_script(processes, code, -signal.SIGTERM).stdout)
    events = events_api.get_records()
    by_model = {event.model: event for event in events}
    assert (by_model["open"].status, by_model["open"].estimated_output_tokens > 0) == ("cancelled", True)
    assert (by_model["slow"].error_type, by_model["slow"].usage_state) == ("process_died", "missing")
    assert len(events) - 2 >= request_count > 0


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(f"init(); emit_calls(10); start_call(){BLOCK_IN_C}", id="main thread blocked in C"),
        pytest.param(
            """
            (thread := threading.Thread(target=init)).start(); thread.join()
            emit_calls(10); start_call(); wait_for_resume()
            """,
            id="init on another thread",
        ),
        pytest.param(
            """
            import asyncio
            async def add_and_remove_handler():
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, print)
                init()
            asyncio.run(add_and_remove_handler())
            emit_calls(10); start_call(); wait_for_resume()
            """,
            id="default restored by asyncio",
        ),
        pytest.param(
            """
            import gevent.monkey; gevent.monkey.patch_all()
            init(); emit_calls(10); start_call()
            print("paused", flush=True)
            time.sleep(600)
            """,
            id="gevent",
        ),
    ],
)
def test_sigterm_flushes_in_any_state_of_the_main_thread(processes, events_api, code):
    service = start_script(processes, "import threading\n" + dedent(code))
    service.terminate()
    assert service.wait(60) == -signal.SIGTERM
    assert (service.stderr.read(), count_outcomes(events_api)) == ("", DELIVERED)


def test_the_host_sees_only_its_own_handlers_and_continues_after_them(processes, events_api):
    code = """
        init()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        def handle_signal(*arguments):
            if callable(previous_handler):
                previous_handler(*arguments)
            wait_for_resume()
        previous_handler = signal.signal(signal.SIGTERM, handle_signal)
        assert signal.getsignal(signal.SIGTERM) is handle_signal
        emit_calls(10)
        event = start_call()
        signal.raise_signal(signal.SIGTERM)
        assert signal.signal(signal.SIGTERM, signal.SIG_IGN) is handle_signal
        signal.raise_signal(signal.SIGTERM)
        delivery.emit_event(event | {"status": "ok"})
    """
    service = start_script(processes, code)
    assert count_outcomes(events_api) == {("ok", None): 10}
    processes.wait_for_exit(service)
    assert len(events_api.lines) == 11


def test_dispositions_from_before_init_are_unchanged(processes, events_api):
    code = """
        import ctypes, faulthandler
        def read_flags():
            ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action := ctypes.create_string_buffer(256))
            return action.raw[136:140]  # `sa_flags` on Linux
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
        signal.siginterrupt(signal.SIGTERM, False)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        faulthandler.register(signal.SIGINT, all_threads=False)  # a handler in C
        flags = read_flags()
        init(); emit_calls(10); start_call()
        assert read_flags() == flags
        for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(signal_number)
    """
    assert "most recent call first" in run_script(processes, code, 5).stderr
    assert count_outcomes(events_api) == DELIVERED


def test_the_hosts_faulthandler_still_ends_a_process_that_is_blocked_in_c(processes, events_api):
    code = f"import faulthandler; init(); faulthandler.register(signal.SIGTERM, chain=True)\n{BLOCK_IN_C}"
    service = start_script(processes, code)
    service.terminate()
    assert service.wait(30) == -signal.SIGTERM
    assert "most recent call first" in service.stderr.read()


@pytest.mark.parametrize("start", ["init()", "(thread := threading.Thread(target=init)).start(); thread.join()"])
def test_sigterm_writes_nothing_to_a_file_that_reuses_a_closed_descriptor(processes, events_api, start):
    code = f"""
        import threading
        {start}
        os.closerange(3, 256)
        files = [open("data", "a") for _ in range(16)]
        while delivery.dispositions.get_disposition(signal.SIGTERM) != signal.SIG_DFL:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGTERM)
    """
    assert run_script(processes, code, -signal.SIGTERM).stderr == ""
    assert (processes.directory / "data").read_text() == ""


def test_a_signal_handler_can_call_os_exit_during_the_flush_of_os_exit(processes, events_api):
    """As after a second Ctrl-C."""
    code = """
        init(); emit_calls(10); start_call()
        signal.signal(signal.SIGINT, lambda *_: os._exit(4))
        signal_numbers = [signal.SIGINT]
        delivery.register_exit_callback(lambda: signal_numbers and os.kill(os.getpid(), signal_numbers.pop()))
        os._exit(4)
    """
    run_script(processes, code, 4)
    assert count_outcomes(events_api) == DELIVERED


def test_os_exit_can_be_pickled(processes, events_api):
    run_script(processes, "import pickle; init(); pickle.loads(pickle.dumps(os._exit))(4)", 4)


def test_pid_1_still_ignores_sigterm(processes, events_api):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if subprocess.run(" ".join([*unshare, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("cannot create a PID namespace")
    script = processes.write_script("tokenbook.init(); os.kill(os.getpid(), 15); emit_calls(); print(os.getpid())")
    result = processes.wait_for_exit(processes.spawn(*unshare, sys.executable, script))
    assert (result.stdout, len(events_api.lines)) == ("1\n", 1)


def test_a_lock_held_by_the_main_thread_cannot_prevent_the_exit(processes, events_api):
    code = """
        init()
        delivery.termination.TERMINATION_TIMEOUT_SECONDS, delivery.EXIT_TIMEOUT_SECONDS = 1.1, 3600
        with delivery.forking.fork_lock:
            emit_calls()
            signal.raise_signal(signal.SIGTERM)
    """
    run_script(processes, code, -signal.SIGTERM)


def test_sigterm_does_not_wait_for_a_kafka_that_is_down(processes, closed_port_address, journal):
    code = """
        delivery.termination.TERMINATION_TIMEOUT_SECONDS = delivery.EXIT_TIMEOUT_SECONDS = 3600
        init(); emit_calls(); signal.raise_signal(signal.SIGTERM)
    """
    run_script(processes, code, -signal.SIGTERM, TOKENBOOK_KAFKA=closed_port_address)
    assert len(list(journal.glob("*/*.log"))) == 1


@pytest.mark.parametrize(("duplicate_seconds", "event_count"), [(600, 10), (0, 0)])
def test_only_a_late_second_sigterm_interrupts_the_flush(processes, events_api, duplicate_seconds, event_count):
    request_received, may_respond = threading.Event(), threading.Event()
    events_api.status_override = lambda body: request_received.set() or (may_respond.wait(60) and None)
    code = f"""
        delivery.termination.DUPLICATE_SIGNAL_SECONDS = {duplicate_seconds}
        delivery.termination.TERMINATION_TIMEOUT_SECONDS = delivery.EXIT_TIMEOUT_SECONDS = 3600
        shipper.STALL_TIMEOUT_SECONDS = 3600
        init(); emit_calls(10); wait_for_resume()
    """
    service = start_script(processes, code)
    service.terminate()
    assert request_received.wait(60)
    service.terminate()
    if event_count:
        with pytest.raises(subprocess.TimeoutExpired):
            service.wait(0.2)
        may_respond.set()
    else:  # the kernel merges two pending signals, so the second one may not have been late
        wait_until(lambda: service.terminate() or service.poll() is not None)
    assert (service.wait(30), len(events_api.lines)) == (-signal.SIGTERM, event_count)
    may_respond.set()


def test_a_forked_child_ends_without_affecting_its_parent(processes, events_api):
    code = """
        import ctypes
        def run_child(fork, function, *, terminate=False):
            if not (pid := fork()):
                function()
            if terminate:
                os.kill(pid, signal.SIGTERM)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        init()
        delivery.stop_delivery()  # this process must not adopt a journal
        assert run_child(os.fork, lambda: (emit_calls(5), start_call(), os._exit(4))) == 4
        assert run_child(os.fork, lambda: (emit_calls(5), signal.raise_signal(signal.SIGTERM))) == -15
        assert {run_child(os.fork, lambda: time.sleep(600), terminate=True) for _ in range(10)} == {-15}
        if sys.platform == "linux":
            assert run_child(ctypes.PyDLL(None).fork, lambda: signal.raise_signal(signal.SIGTERM)) == -15
    """
    run_script(processes, code)
    assert count_outcomes(events_api) == DELIVERED


def test_threads_that_outlive_the_main_thread_deliver_their_events(processes, events_api):
    script = processes.write_script(
        INIT
        + dedent("""
        def run_daemon():
            atexit_started.wait()
            emit_calls(5); start_call()
            daemon_finished.set()
        init()
        threading.Thread(target=lambda: (threading.main_thread().join(), emit_calls(5))).start()
        threading.Thread(target=run_daemon, daemon=True).start()
        """)
    )
    last_exit_handler = """\
        import atexit, threading
        atexit_started, daemon_finished = threading.Event(), threading.Event()
        atexit.register(lambda: (atexit_started.set(), daemon_finished.wait()))
    """
    script.write_text(dedent(last_exit_handler) + script.read_text())
    processes.wait_for_exit(processes.spawn(sys.executable, script))
    assert count_outcomes(events_api) == DELIVERED


ASGI_APP = """
import asyncio

async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        INIT_STATEMENT
        await send({"type": "lifespan.startup.complete"})
        await receive()
        emit_calls(step="lifespan")
        await send({"type": "lifespan.shutdown.complete"})
        return
    event = start_call(step=scope["path"])
    if scope["path"] == "/slow":
        open("started", "w").close()
        while not os.path.exists("resume"):
            await asyncio.sleep(0.01)
    delivery.emit_event(event | {"status": "ok"})
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})
"""


@pytest.mark.parametrize(
    ("command", "init_statement", "status", "worker_count"),
    [
        ("uvicorn --fd={}", "init()", -signal.SIGTERM, 1),
        ("uvicorn --fd={} --workers=2 --timeout-worker-healthcheck=60", "await asyncio.to_thread(init)", 0, 2),
        ("gunicorn --bind=fd://{} --no-control-socket -k uvicorn.workers.UvicornWorker", "init()", 0, 1),
    ],
)
def test_a_graceful_shutdown_delivers_every_call(processes, events_api, command, init_statement, status, worker_count):
    processes.write_script(INIT + ASGI_APP.replace("INIT_STATEMENT", init_statement), "web.py")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as executor:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        arguments = command.format(descriptor).split()
        server = processes.spawn(sys.executable, "-m", *arguments, "web:app", pass_fds=[descriptor])
        if worker_count > 1:
            for _ in range(worker_count):
                next(line for line in server.stderr if "startup complete" in line)
        for _ in range(10):
            opener.open(f"{url}/fast", timeout=60).close()
        response = executor.submit(opener.open, f"{url}/slow", timeout=60)
        wait_until((processes.directory / "started").exists)
        server.terminate()
        next(line for line in server.stderr if "Waiting for connections to close" in line)
        (processes.directory / "resume").touch()
        response.result().close()
    processes.wait_for_exit(server, status)
    assert Counter(event.step for event in deduplicate_records(events_api.lines)) == {
        "/fast": 10,
        "/slow": 1,
        "lifespan": worker_count,
    }
    assert b"process_died" not in b"".join(events_api.lines)
