import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.producers.dialects.replay import OPENAI, replay_single_event
from tests.producers.tap.mock_responses import CHAT
from tokenbook.dialects import request, routes, token_heuristics
from tokenbook.tap.templates import find_template

URL = f"{OPENAI}/chat/completions"
ROUTE = routes.find_route("POST", "api.openai.com", None, "/v1/chat/completions", None)


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({}, None),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2048}}, "2048"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max"),
        ({"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}}, "0"),
        ({"generationConfig": {"thinkingConfig": {"thinking_level": "HIGH"}}}, "high"),
        ({"additionalModelRequestFields": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}, "1024"),
    ],
)
def test_effort_is_read_from_the_request(body, effort):
    assert replay_single_event(URL, CHAT.json_body, request=body).effort == effort


@pytest.mark.parametrize("key", ["metadata", "requestMetadata", "labels"])
def test_attribution_comes_from_request_metadata(key):
    assert replay_single_event(URL, CHAT.json_body, request={key: {"tenant": "acme"}}).tenant == "acme"


def test_only_top_level_settings_are_read():
    nested = {
        "role": "user",
        "content": '"model": "quoted" \ud83d',
        "model": "nested",
        "metadata": {"tenant": "nested"},
    }
    body = json.dumps({"messages": [nested] * 2000, "model": "real", "tools": [nested] * 100}).encode()
    assert request.parse_settings(body) == {"model": "real"}


def test_settings_are_read_from_a_multipart_body():
    import requests

    form = requests.Request("POST", URL, data={"model": "whisper-1"}, files={"file": b"\0" * 99_999}).prepare()
    assert request.parse_settings(form.body)["model"] == "whisper-1"


def test_an_attachment_estimate_does_not_depend_on_its_size():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2_000_000}}
    body = json.dumps({"messages": [{"role": "user", "content": [image]}]}).encode()
    assert 1000 < token_heuristics.estimate_input_tokens(body) < 1100


_JSON_FRAGMENTS = st.lists(st.sampled_from(["}", "]", '}],"', '"model":"x"}', "]}", "\\", "words "]), max_size=6).map(
    "".join
)
_OBJECTS = st.lists(
    st.recursive(
        _JSON_FRAGMENTS, lambda inner: st.lists(st.dictionaries(st.sampled_from(["model", "b"]), inner)), max_leaves=4
    ),
    max_size=2,
).map(lambda values: [{"content": value} for value in values])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    _OBJECTS,
    _OBJECTS,
    st.permutations(["messages", "model", "metadata", "tools", "stream"]),
    st.sampled_from([1, 9000]),
)
def test_skipping_a_prompt_loses_no_setting(messages, tools, order, word_count):
    expected = {"model": "real", "metadata": {"tenant": "acme"}, "stream": True}
    payload = {**expected, "messages": [{"content": "words " * word_count}, *messages], "tools": tools}
    body = json.dumps({key: payload[key] for key in order}, separators=(",", ":")).encode()
    assert find_template(ROUTE, None, body).settings == expected
