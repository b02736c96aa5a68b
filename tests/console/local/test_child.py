"""In production the child is the broker's JVM. These tests use a server that starts faster."""

import os
import signal
import subprocess
import sys
import time

from tests.support.processes import wait_until
from tokenbook_console.local.child import ChildProcess
from tokenbook_console.local.ports import find_free_port, is_port_free

PARENT_SCRIPT = """
import os, signal, sys, threading
from pathlib import Path
from tokenbook_console.local.child import ChildProcess

signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
server = f"import signal, socket; held = socket.create_server(('127.0.0.1', {sys.argv[1]}))"
server += "; print('up', flush=True); signal.pause()"
children = []
command = [sys.executable, "-c", server]
starter = threading.Thread(target=lambda: children.append(ChildProcess(command, Path(), Path("log"))))
starter.start()
starter.join()
if os.fork() == 0:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
while True:
    signal.pause()
"""


def test_survives_its_starting_thread_and_sigint_but_exits_with_a_parent_that_has_forked(tmp_path):
    port = find_free_port()
    command = [sys.executable, "-c", PARENT_SCRIPT, str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as parent:
        try:
            assert parent.stdout.readline() == b"forked\n"
            wait_until((tmp_path / "log").read_text)
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.stdout.readline() == b"interrupted\n"
            time.sleep(0.2)
            assert not is_port_free(port)
        finally:
            parent.kill()
        wait_until(lambda: is_port_free(port))


def test_stop_kills_a_child_that_ignores_sigterm(tmp_path):
    script = "trap '' TERM; echo up; exec sleep 600"
    child = ChildProcess(["sh", "-c", script], tmp_path, tmp_path / "log")
    wait_until(child.log_file.read_text)
    child.stop(0.1)
    assert not child.is_alive
