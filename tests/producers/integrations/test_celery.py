import json
import sys
from collections import Counter
from contextvars import Context
from types import SimpleNamespace

import pytest
from celery import Celery, signals

import tokenbook
from tests.producers.events import deduplicate_records
from tests.support.processes import wait_until
from tokenbook.attribution import get_current_labels
from tokenbook.integrations import agent_frames

TASKS_SCRIPT = """
    from celery import Celery

    tokenbook.init(service="worker")
    tokenbook.instrument_celery()
    app = Celery(broker="filesystem://")
    directories = dict.fromkeys(["data_folder_in", "data_folder_out"], "queue") | {"control_folder": "control"}
    app.conf.broker_transport_options = directories | {"polling_interval": 0.05}
    app.conf.worker_prefetch_multiplier = 0

    @app.task(name="summarise")
    def summarise():
        emit_calls()
"""


@pytest.mark.slow
def test_tags_propagate_to_prefork_children_and_every_event_is_delivered(processes, read_kafka_records):
    (processes.directory / "queue").mkdir()
    processes.write_script(TASKS_SCRIPT, "tasks.py")
    processes.run_script("""
        import tasks
        tokenbook.init(service="web")
        for tenant in ("acme", None, "globex", "acme", None):
            with tokenbook.tags(tenant=tenant, team=tenant and "search"):
                tasks.summarise.delay()
    """)
    options = ["--pool=prefork", "--concurrency=2", "--without-mingle", "--without-gossip"]
    worker = processes.spawn(sys.executable, "-m", "celery", "-A", "tasks", "worker", *options, C_FORCE_ROOT="1")
    wait_until(lambda: len(read_kafka_records()) >= 5)
    worker.terminate()
    processes.wait_for_exit(worker)
    events = deduplicate_records(read_kafka_records())
    assert Counter((event.service, event.tenant, event.tags.get("team")) for event in events) == {
        ("worker", "acme", "search"): 2,
        ("worker", "globex", "search"): 1,
        ("worker", None, None): 2,
    }


def test_an_eager_task_sees_and_restores_its_callers_tags():
    tokenbook.instrument_celery()

    @Celery(broker="memory://", set_as_current=False).task(shared=False)
    def get_tenant():
        return get_current_labels().get("tenant")

    with tokenbook.tags(tenant="acme"):
        assert (get_tenant.apply().get(), get_current_labels()["tenant"]) == ("acme", "acme")


def test_a_task_continues_its_senders_run():
    tokenbook.instrument_celery()
    agent_frames.register_adapter()
    headers = {}

    def send_task():
        with tokenbook.tags(session_id="own"):
            agent_frames.enter_frame(agent_frames.start_run(None, "s1").create_agent("triage"))
            with tokenbook.tags(tool="enqueue"):
                signals.before_task_publish.send("task", headers=headers)
                return get_current_labels()

    def run_task():
        task = SimpleNamespace(request=SimpleNamespace(is_eager=False, headers=json.loads(json.dumps(headers))))
        signals.task_prerun.send("task", task=task)
        initial_labels = get_current_labels()
        agent_frames.enter_frame(agent_frames.start_run(agent_frames.get_current_frame()).create_agent("worker"))
        nested_labels = get_current_labels()
        signals.task_postrun.send("task", task=task)
        return initial_labels, nested_labels, get_current_labels()

    sent_labels = Context().run(send_task)
    tags = {"agent": "worker", "tool": "enqueue", "session_id": "own", "call_path": "triage/tool:enqueue/worker"}
    assert Context().run(run_task) == (sent_labels, {"trace_id": sent_labels["trace_id"], "tags": tags}, {})
