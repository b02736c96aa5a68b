import json
import threading

import pytest

import tokenbook
from tests.producers.events import make_event
from tests.support.processes import wait_until
from tokenbook import chunks, delivery
from tokenbook.prompts import backlog, sampling
from tokenbook_schemas.records import parse_record

CHUNK = "Refunds take five working days. " * 20
REQUEST = {"messages": [{"role": "system", "content": "Be kind."}, {"role": "user", "content": f"{CHUNK} Why?"}]}
SAMPLING_PRELUDE = f"""
from tokenbook.prompts import sampling

def emit_sampled_call(key=b"", **fields):
    event, body = start_call(operation="chat", **fields), {json.dumps(REQUEST).encode()!r}
    sampled_call = sampling.sample_call(event, body, lambda: {{b"authorization": b"Bearer " + key}})
    event |= {{"status": "ok", "billed_input_tokens": 150}}
    delivery.emit_event(event)
    sampling.enqueue_profile(sampled_call, event, body)
"""


@pytest.fixture
def emitted(monkeypatch):
    sampling.drain_backlog(30)
    records = []
    monkeypatch.setattr(delivery, "emit_event", lambda event: records.append(parse_record(json.dumps(event).encode())))
    monkeypatch.setattr(sampling, "_sampler", sampling.Sampler(1))
    monkeypatch.setattr(sampling, "_tokenizer", None)
    yield records
    sampling.drain_backlog(30)


def simulate_call(request=REQUEST, response=b"", **fields):
    event, body = make_event(**{"operation": "chat", "billed_input_tokens": 150} | fields), json.dumps(request).encode()
    if sampled_call := sampling.sample_call(event, body, dict):
        sampled_call.on_chunk(response)
        sampling.enqueue_profile(sampled_call, event, body)
    return event


def test_the_event_is_emitted_again_from_another_thread_with_segments_and_no_text(emitted, monkeypatch):
    monkeypatch.setattr(backlog, "BATCH_SECONDS", 0.01)
    monkeypatch.setattr(sampling, "_backlogs", {})
    threads = set()
    sampling.configure_sampling(
        sample_rate=1, tokenizer=lambda text: threads.add(threading.get_ident()) or len(text) // 4
    )
    threads.clear()
    with chunks([CHUNK]), tokenbook.tags(step="generate"):
        event = simulate_call(REQUEST | {"tools": [{"name": "idle"}, {"name": "lookup"}]}, b'{"name":"lookup"}')
    (profiled,) = wait_until(lambda: emitted)
    assert threading.get_ident() not in threads
    original = parse_record(json.dumps(event).encode()).model_dump(exclude_none=True)
    assert original.items() < profiled.model_dump().items()
    assert profiled.estimated_chunk_tokens > 120
    assert json.loads(profiled.prompt_profile)["called"] == [1]
    assert not any(word in profiled.model_dump_json() for word in ("Refunds", "kind.", "Why", "lookup"))


def test_no_profile_without_a_prompt_or_input_tokens_or_under_capture(emitted):
    simulate_call(operation="embeddings")
    simulate_call(billed_input_tokens=None)
    simulate_call(["not", "a", "request"])
    with tokenbook.testing.capture():
        simulate_call()
    sampling.drain_backlog(30)
    assert emitted == []


def test_the_backlog_is_bounded_and_survives_a_failing_tokenizer(emitted, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES", 100_000)
    release = threading.Event()

    def tokenizer(text):
        assert release.wait(60)
        return 1 // len(text.removeprefix("fail"))

    monkeypatch.setattr(sampling, "_tokenizer", tokenizer)
    simulate_call({"input": "fail"})
    for _ in range(50):
        simulate_call()
    release.set()
    sampling.drain_backlog(60)
    assert 1 <= len(emitted) <= 6


@pytest.mark.parametrize(
    "options", [{"sample_rate": 10}, {"sample_rate": float("nan")}, {"sample_rate": "all"}, {"tokenizer": str.split}]
)
def test_invalid_settings_are_rejected(emitted, options):
    with pytest.raises(ValueError, match="must"):
        sampling.configure_sampling(**options)


def get_profiled_events(events_api):
    return [event for event in map(parse_record, events_api.lines) if getattr(event, "prompt_profile", None)]


def test_exit_drains_the_backlog_and_a_forked_child_has_its_own(processes, events_api):
    script = """
emit_sampled_call(step="parent")
if not (child := os.fork()):
    emit_sampled_call(step="child")
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
"""
    processes.run_script(SAMPLING_PRELUDE + script)
    assert sorted(event.step for event in get_profiled_events(events_api)) == ["child", "parent"]


def test_hashes_agree_between_processes_that_share_a_secret_and_only_those(processes, events_api, tmp_path):
    script = """
emit_sampled_call(b"a" * 40, step="key a")
emit_sampled_call(b"b" * 40, step="key b")
emit_sampled_call(b"dummy", step=os.path.basename(os.environ["XDG_STATE_HOME"]))
"""
    for machine in ("one", "one", "two"):
        processes.run_script(SAMPLING_PRELUDE + script, XDG_STATE_HOME=str(tmp_path / machine))
    step_hashes = [
        (event.step, json.loads(event.prompt_profile)["hashes"]) for event in get_profiled_events(events_api)
    ]
    assert len(step_hashes) == 9
    assert len(set(step_hashes)) == len({hashes for _, hashes in step_hashes}) == 4
