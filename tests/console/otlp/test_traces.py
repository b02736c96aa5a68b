from tests.console.otlp.spans import (
    CALL_ATTRIBUTES,
    CHAT_ATTRIBUTES,
    build_export_request,
    build_span_event,
    convert_request,
    merge_requests,
)
from tests.support.ledger import query_ledger_totals, store_usage_events

ROOT_ID, STEP_ID, CALL_ID = "a1" * 8, "b2" * 8, "c3" * 8
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "summarize"}


def test_the_event_id_of_a_span_is_stable_across_releases():
    assert str(build_span_event(spanId=CALL_ID).event_id) == "24b68fcc-adec-5bc0-badf-da45852aabbe"


def test_a_call_inherits_the_labels_of_its_nearest_ancestors_in_any_order():
    root_labels = {"ai.settings.context.tenant": "acme", "tokenbook.step": "root", "tokenbook.tags.plan": "pro"}
    requests = [
        build_export_request(AGENT | root_labels, scope="gen_ai", spanId=ROOT_ID),
        build_export_request({"tokenbook.step": "draft", "user.id": "step"}, spanId=STEP_ID, parentSpanId=ROOT_ID),
        build_export_request(
            CHAT_ATTRIBUTES | {"user.id": "ada"}, parentSpanId=STEP_ID, resource={"tokenbook.step": "x"}
        ),
    ]
    for ordered in (requests, requests[::-1]):
        [event] = convert_request(merge_requests(*ordered))
        assert (event.tenant, event.feature, event.step, event.user_id) == ("acme", "summarize", "draft", "ada")
        assert event.tags["plan"] == "pro"


def test_a_label_of_a_span_overrides_that_of_its_resource_under_any_prefix():
    attributes = CHAT_ATTRIBUTES | {"ai.settings.context.tenant": "acme"}
    assert build_span_event(attributes, resource={"tokenbook.tenant": "default"}).tenant == "acme"


def test_a_span_of_another_trace_is_not_an_ancestor():
    root = build_export_request({"tokenbook.tenant": "acme"}, spanId=ROOT_ID, traceId="ab" * 16)
    [event] = convert_request(merge_requests(root, build_export_request(parentSpanId=ROOT_ID)))
    assert (event.tenant, event.tags["otel.parent_span_id"]) == (None, ROOT_ID)


def test_a_cycle_of_parents_loses_no_call():
    first = build_export_request(spanId=ROOT_ID, parentSpanId=STEP_ID)
    second = build_export_request(spanId=STEP_ID, parentSpanId=ROOT_ID)
    own_parent = build_export_request(CALL_ATTRIBUTES, scope="gen_ai", spanId=CALL_ID, parentSpanId=CALL_ID)
    assert len(convert_request(merge_requests(first, second, own_parent))) == 3


def test_the_receivers_own_tags_survive_the_tag_limit():
    event = build_span_event(CHAT_ATTRIBUTES | {f"tokenbook.tags.t{index}": "x" for index in range(99)}, scope="s")
    assert (len(event.tags), event.tags["otel.scope"]) == (64, "s")


def test_the_root_span_of_an_ai_sdk_embedding_is_not_a_second_call(db):
    attributes = CALL_ATTRIBUTES | {
        "gen_ai.operation.name": "embeddings",
        "gen_ai.request.model": "text-embedding-3-small",
    }
    call = build_export_request(attributes | {"gen_ai.usage.input_tokens": 8000}, scope="gen_ai", parentSpanId=ROOT_ID)
    root = build_export_request(attributes, scope="gen_ai", spanId=ROOT_ID)
    assert [event.billed_input_tokens for event in convert_request(merge_requests(call, root))] == [8000]
    for request in (call, root):
        store_usage_events(db, convert_request(request))
    assert query_ledger_totals(db)[0] == 1


def test_a_litellm_key_without_an_alias_is_labelled_by_a_digest():
    attributes = {"metadata.user_api_key_hash": "secret", "metadata.user_api_key_team_id": "team-7"}
    event = build_span_event(CHAT_ATTRIBUTES | attributes)
    assert (event.tenant, event.tags["key"]) == ("team-7", "2bb80d537b1da3e3")
