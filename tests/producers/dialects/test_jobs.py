"""Batches and background jobs are charged once, regardless of how often or by whom they are fetched."""

import json

import pytest

import tokenbook
from tests.producers.dialects.replay import (
    ANTHROPIC,
    GEMINI,
    OPENAI,
    encode_json_lines,
    encode_sse,
    replay_response,
    replay_single_event,
    sum_token_counters,
)
from tokenbook import delivery
from tokenbook.dialects.batches import parse_result_events
from tokenbook_schemas.notices import JobOutput
from tokenbook_schemas.records import parse_record

OCTET_STREAM = "application/octet-stream"
USAGE = {"input_tokens": 1000, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 900}}


def build_response(status, **extra_fields):
    body = {"id": "resp_1", "object": "response", "created_at": 1790000000, "model": "gpt-5", "status": status}
    return {**body, "background": True, "usage": USAGE if status == "completed" else None, **extra_fields}


def build_openai_line(custom_id, status_code=200, body=None):
    body = body or build_response("completed", background=False, service_tier="default")
    http_response = {"status_code": status_code, "body": body}
    return {"id": f"batch_req_{custom_id}", "custom_id": custom_id, "response": http_response, "error": None}


def build_anthropic_line(custom_id):
    usage = {"input_tokens": 20, "output_tokens": 5}
    message = {"type": "message", "id": f"msg_{custom_id}", "model": "claude", "usage": usage}
    return {"custom_id": custom_id, "result": {"type": "succeeded", "message": message}}


def replay_fetch(url, body, **options):
    with tokenbook.tags(tenant="fetcher"):
        return replay_response(url, body, method="GET", **options)


def import_results(body, **options):
    events = parse_result_events(body.splitlines(keepends=True), **{"provider": None, "job_id": None, **options})
    return [parse_record(json.dumps(event).encode()) for event in events]


def list_event_ids(events):
    return [event.event_id for event in events]


def test_fetching_a_stored_response_costs_nothing():
    stored = build_response("completed", background=False)
    assert sum_token_counters(replay_single_event(f"{OPENAI}/responses", stored)) == (1000, 900, 0, 9, 0)
    assert replay_fetch(f"{OPENAI}/responses/resp_1", stored) == []
    assert replay_fetch(f"{OPENAI}/chat/completions/c1", {"usage": {"prompt_tokens": 1}}) == []


def test_a_background_response_is_one_call_with_missing_usage_until_fetched():
    with tokenbook.tags(tenant="acme"):
        submission, pending = replay_response(f"{OPENAI}/responses", build_response("queued"))
    assert (submission.part, submission.job_role, submission.job_id) == (0, "submission", "resp_1")
    assert (submission.tenant, submission.usage_state, sum_token_counters(submission)) == ("acme", "complete", None)
    assert (pending.part, pending.job_role, pending.usage_state, pending.ts) == (1, "result", "missing", submission.ts)

    url = f"{OPENAI}/responses/resp_1"
    assert replay_fetch(url, build_response("in_progress")) == []
    resumed = encode_sse({"type": "response.completed", "response": build_response("completed")})
    for (result,) in (replay_fetch(url, build_response("completed")), replay_fetch(f"{url}?stream=true", resumed)):
        assert (result.event_id, result.job_id, result.tenant) == (pending.event_id, "resp_1", None)
        assert (result.usage_state, sum_token_counters(result)) == ("complete", (1000, 900, 0, 9, 0))
    (cancelled,) = replay_response(f"{url}/cancel", build_response("cancelled"), request={})
    assert (cancelled.event_id, cancelled.status) == (pending.event_id, "cancelled")


def test_a_streamed_background_response_and_a_later_fetch_have_the_same_event_id():
    frames = [{"type": f"response.{status}", "response": build_response(status)} for status in ("queued", "completed")]
    submission, result = replay_response(f"{OPENAI}/responses", encode_sse(*frames))
    assert (sum_token_counters(submission), sum_token_counters(result)) == (None, (1000, 900, 0, 9, 0))
    assert list_event_ids(replay_fetch(f"{OPENAI}/responses/resp_1", build_response("completed"))) == [result.event_id]


def test_a_batch_is_charged_from_its_results_and_never_from_a_poll(monkeypatch):
    batch = {"id": "batch_1", "object": "batch", "status": "validating", "created_at": 1790000000, "usage": USAGE}
    request = {"input_file_id": "file-in", "metadata": {"tenant": "acme"}}
    submission = replay_single_event(f"{OPENAI}/batches", batch, request=request)
    assert (submission.job_role, submission.job_id, submission.tenant) == ("submission", "batch_1", "acme")
    assert (submission.usage_state, sum_token_counters(submission)) == ("complete", None)

    url, body = f"{OPENAI}/files/file-out/content", encode_json_lines(build_openai_line("a"), build_openai_line("b"))
    events, repeated_events = (replay_fetch(url, body, content_type=OCTET_STREAM, seed=seed) for seed in (1, 2))
    assert list_event_ids(events) == list_event_ids(repeated_events)
    assert (len(set(list_event_ids(events))), sum_token_counters(*events)) == (2, (2000, 1800, 0, 18, 0))
    labels = {(event.job_role, event.job_id, event.service_tier, event.tenant) for event in events}
    assert labels == {("result", "file-out", "batch", None)}

    records = []
    monkeypatch.setattr(
        delivery, "emit_event", lambda record: records.append(parse_record(json.dumps(record).encode()))
    )
    completed_batch = {**batch, "status": "completed", "output_file_id": "file-out"}
    replay_fetch(f"{OPENAI}/batches/batch_1", batch)
    replay_fetch(f"{OPENAI}/batches/batch_1", completed_batch)
    replay_fetch(f"{OPENAI}/batches?limit=2", {"object": "list", "data": [completed_batch]})
    notices = [(type(record), record.job_id, record.output_id) for record in records]
    assert notices == [(JobOutput, "batch_1", "file-out")] * 2
    assert records[0] == records[1]


def test_anthropic_results_have_the_batch_id_as_job_id():
    rejected = {"type": "errored", "error": {"type": "error", "error": {"type": "invalid_request_error"}}}
    failed_lines = [{"custom_id": "b", "result": rejected}, {"custom_id": "c", "result": {"type": "expired"}}]
    events = replay_fetch(
        f"{ANTHROPIC}/messages/batches/msgbatch_1/results", encode_json_lines(build_anthropic_line("a"), *failed_lines)
    )
    assert {(event.job_id, event.service_tier) for event in events} == {("msgbatch_1", "batch")}
    assert [(event.status, event.error_type, sum_token_counters(event)) for event in events] == [
        ("ok", None, (20, 0, 0, 5, 0)),
        ("error", "invalid_request_error", None),
        ("cancelled", "not_sent", None),
    ]


@pytest.mark.parametrize(
    ("url", "build_line"),
    [
        (f"{OPENAI}/files/f/content", build_openai_line),
        (f"{ANTHROPIC}/messages/batches/b/results", build_anthropic_line),
    ],
)
def test_an_imported_file_and_a_fetched_file_produce_the_same_events(url, build_line):
    body = encode_json_lines(build_line("a"), build_line("b"))
    fetched_events = replay_fetch(url, body.rstrip(), content_type=OCTET_STREAM)
    imported_events = import_results(b"\xef\xbb\xbf" + body.replace(b"\n", b"\r\n\r\n"))
    assert list_event_ids(imported_events) == list_event_ids(fetched_events)
    assert sum_token_counters(*imported_events) == sum_token_counters(*fetched_events)
    assert imported_events[0].provider == fetched_events[0].provider
    overridden_events = import_results(body, provider="azure", job_id="j")
    assert {(event.provider, event.job_id) for event in overridden_events} == {("azure", "j")}


def test_a_rejected_batch_line_is_an_error_without_usage():
    (event,) = import_results(
        encode_json_lines(build_openai_line("a", 400, {"error": {"code": "context_length_exceeded"}}))
    )
    assert (event.status, event.http_status, event.error_type) == ("error", 400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"custom_id": "b", "respo', "line 3 is not a JSON object"),
        (b'{"custom_id": "b", "body": {}}', "line 3 .* the batch's input file"),
        (b'{"name": "b"}', "line 3 is not an OpenAI, Anthropic or Gemini batch result"),
    ],
)
def test_an_invalid_line_raises_with_its_line_number(line, message):
    with pytest.raises(ValueError, match=message):
        import_results(encode_json_lines(build_openai_line("a")) + b"\n" + line)


def test_other_files_produce_no_events():
    for body in (encode_json_lines({"messages": []}, build_openai_line("a")), b"%PDF-1.7 ..."):
        assert replay_fetch(f"{OPENAI}/files/file-1/content", body, content_type=OCTET_STREAM) == []


def test_gemini_inline_and_file_results_have_the_same_event_id():
    submission = replay_single_event(
        f"{GEMINI}/models/gemini-3:batchGenerateContent", {"name": "batches/1"}, request={"batch": {}}
    )
    line = {"response": {"responseId": "r1", "modelVersion": "gemini-3", "usageMetadata": {"promptTokenCount": 8}}}
    output = {"inlinedResponses": {"inlinedResponses": [line]}}
    (inline,) = replay_fetch(
        f"{GEMINI}/batches/1", {"name": "batches/1", "metadata": {"output": output}, "response": output}
    )
    assert (inline.job_id, inline.service_tier, inline.billed_input_tokens) == (submission.job_id, "batch", 8)
    (from_file,) = replay_fetch(
        f"{GEMINI}/files/batch-1:download?alt=media", encode_json_lines({"key": "a", **line}), content_type=OCTET_STREAM
    )
    assert (from_file.event_id, from_file.job_id) == (inline.event_id, "files/batch-1")


def test_an_interaction_is_charged_once_however_often_it_is_fetched():
    usage = {"total_input_tokens": 10, "total_output_tokens": 4, "total_thought_tokens": 6, "total_cached_tokens": 2}
    interaction = {"id": "i1", "model": "gemini-3", "status": "completed", "usage": usage}
    _, result = replay_response(
        f"{GEMINI}/interactions", encode_sse({"event_type": "interaction.completed", "interaction": interaction})
    )
    assert sum_token_counters(result) == (10, 2, 0, 10, 6)
    assert list_event_ids(replay_fetch(f"{GEMINI}/interactions/i1", interaction)) == [result.event_id]
    unstored = replay_single_event(f"{GEMINI}/interactions", interaction, request={"store": False})
    assert unstored.billed_input_tokens == 10


def test_run_steps_do_not_duplicate_the_usage_of_the_run():
    def build_run_object(object_type, name, tokens):
        return {"object": object_type, "id": name, "status": "completed", "usage": {"prompt_tokens": tokens}}

    run = build_run_object("thread.run", "run_1", 124)
    frames = encode_sse(
        build_run_object("thread.run.step", "step_1", 61),
        build_run_object("thread.run.step", "step_2", 63),
        run,
        "[DONE]",
    )
    events = replay_response(f"{OPENAI}/threads/t/runs", frames)
    assert sum_token_counters(*events) == (124, 0, 0, 0, 0)
    assert list_event_ids(replay_fetch(f"{OPENAI}/threads/t/runs/run_1", run)) == list_event_ids(events[1:])
