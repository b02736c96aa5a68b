"""The recipe of docs/guides/litellm-proxy.md.

To run it with the real proxy, set `TOKENBOOK_TEST_LITELLM` to the `litellm` program of an environment that has
`litellm[proxy]` and confluent-kafka. That extra conflicts with the ledger's dependencies.
"""

import asyncio
import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from hashlib import sha256
from types import SimpleNamespace
from uuid import uuid4

import httpx2
import pytest
import yaml

import tokenbook
from tests.docs import read_code_blocks
from tests.producers.fake_api import FakeApi
from tests.producers.tap.mock_responses import CHAT, MESSAGES, RESPONSES, build_error_response
from tests.producers.tap.server import MockProviderServer, MockResponse
from tests.support.ledger import store_usage_events
from tests.support.prerequisites import REPOSITORY_ROOT
from tests.support.processes import wait_until
from tokenbook import attribution
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.local.ports import find_free_port, is_port_free

GUIDE = "guides/litellm-proxy.md"
MODELS = {"gpt": "gpt-4o", "claude": "claude-haiku-4-5", "embedder": "text-embedding-3-small", "ocr": "mistral-ocr"}
PROVIDERS = {"gpt": "openai", "claude": "anthropic", "embedder": "openai", "ocr": "mistral"}
PROMPT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 50, "user": "u1"}
AUTH_MODULE = """
from litellm.proxy._types import UserAPIKeyAuth

async def authenticate(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, team_id="t1", team_alias="search", key_alias=api_key.removeprefix("sk-"))
"""
EMBEDDING = {"object": "list", "data": [{"object": "embedding", "index": 0, "embedding": [0.5]}], "model": "served"}


def test_the_callback_labels_each_request_and_never_stores_a_key():
    from litellm.types.proxy.auth.user_api_key_auth import UserAPIKeyAuth

    from tokenbook.integrations.litellm_proxy import callback

    guide_module = {}
    exec(read_code_blocks(GUIDE, "Labels", "python")[0], guide_module)

    async def get_labels(hook, data, **fields):
        await hook.async_pre_call_hook(UserAPIKeyAuth(**fields), None, data, "acompletion")
        return attribution.get_current_labels()

    async def handle_requests():
        """One context handles all three, as on a connection that is kept alive."""
        names = {"team_id": "t1", "team_alias": "search", "key_alias": "ci", "end_user_id": "u1"}
        passthrough = {"litellm_logging_obj": SimpleNamespace(litellm_call_id="c2"), "litellm_call_id": "forged"}
        return [
            await get_labels(callback, {"litellm_call_id": "c1"}, api_key="sk-secret", **names),
            await get_labels(callback, passthrough, api_key="secret"),
            await get_labels(guide_module["callback"], {}, metadata={"customer": "acme"}),
        ]

    named, unnamed, customized = asyncio.run(handle_requests())
    assert (named["tenant"], named["user_id"], customized["tenant"]) == ("search", "u1", "acme")
    assert named["tags"] == {"via": "litellm", "team": "search", "key": "ci", "proxy_request_id": "c1"}
    assert unnamed["tags"] == {"via": "litellm", "key": sha256(b"secret").hexdigest()[:16], "proxy_request_id": "c2"}
    assert not unnamed.keys() & {"tenant", "user_id"}


def test_the_messages_api_of_litellm_is_metered_without_the_callback():
    import litellm

    request = {"model": "anthropic/claude-haiku-4-5", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    with FakeProvider() as provider, tokenbook.testing.capture() as events:
        asyncio.run(litellm.anthropic.messages.acreate(**request, api_base=provider.url, api_key="dummy"))
    assert [event.billed_output_tokens for event in events] == [provider.ledger[0].tokens.output]


def test_the_callback_covers_the_requests_that_litellm_sends_from_rust(journal):
    from litellm.types.utils import CallTypes

    from tokenbook.integrations.litellm_proxy import callback

    with tokenbook.testing.capture() as events:
        for model, call_type in (
            ("mistral/mistral-ocr", CallTypes.aocr),
            ("bedrock/voxtral", CallTypes.atranscription),
            ("openai/whisper-1", CallTypes.atranscription),
        ):
            asyncio.run(callback.async_post_call_success_deployment_hook({"model": model}, None, call_type))
    assert [(event.provider, event.model, event.usage_state) for event in events] == [
        ("mistral", "mistral-ocr", "missing"),
        ("aws", "voxtral", "missing"),
    ]


@pytest.fixture
def proxy(tmp_path):
    program = os.environ.get("TOKENBOOK_TEST_LITELLM") or pytest.skip("needs TOKENBOOK_TEST_LITELLM")
    with ExitStack() as stack:
        upstreams = {provider: MockProviderServer() for provider in set(PROVIDERS.values())}
        api = stack.enter_context(FakeApi())
        for stop in (api.shutdown, *(upstream.stop for upstream in upstreams.values())):
            stack.callback(stop)
        config = yaml.safe_load(read_code_blocks(GUIDE, "2. Add the callback", "yaml")[0])
        config["general_settings"] = {"custom_auth": "auth.authenticate", "master_key": f"sk-{uuid4().hex}"}
        config["router_settings"] = {"num_retries": 1, "disable_cooldowns": True}
        config["model_list"] = [
            {
                "model_name": alias,
                "litellm_params": {
                    "model": f"{provider}/{MODELS[alias]}",
                    "api_base": upstreams[provider].url + "/v1" * (provider == "openai"),
                    "api_key": "dummy",
                },
            }
            for alias, provider in PROVIDERS.items()
        ]
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        (tmp_path / "auth.py").write_text(AUTH_MODULE)
        port = find_free_port()
        environment = {
            "PATH": os.path.dirname(program),
            "PYTHONPATH": os.pathsep.join(str(REPOSITORY_ROOT / name) for name in ("producers", "schemas")),
            "TOKENBOOK_URL": api.url,
            "TOKENBOOK_JOURNAL": str(tmp_path / "journal"),
            "TOKENBOOK_SEGMENT_SAMPLE": "0",
            "TOKENBOOK_HOSTS": ",".join(f"127.0.0.1:{server.server_port}={name}" for name, server in upstreams.items()),
            "ANTHROPIC_API_BASE": upstreams["anthropic"].url,
            "ANTHROPIC_API_KEY": "dummy",
            **dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True"),
            **dict.fromkeys(("LITELLM_OFFLINE_MODE", "AWS_EC2_METADATA_DISABLED", "DO_NOT_TRACK"), "true"),
        }
        _, *arguments = shlex.split(read_code_blocks(GUIDE, "3. Start the proxy", "sh")[0])
        arguments += ["--host", "127.0.0.1", "--port", str(port), "--telemetry=False"]
        command = [sys.executable, "-m", "tokenbook_console", *arguments]
        process = stack.enter_context(subprocess.Popen(command, env=environment, cwd=tmp_path))
        stack.callback(process.terminate)
        wait_until(lambda: process.poll() is not None or not is_port_free(port), 200)
        client = stack.enter_context(httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60))
        yield SimpleNamespace(client=client, upstreams=upstreams, api=api)


def add_real_ids(response, model):
    """Give `response` a priced model and ids that look like a provider's."""
    for name in ("c1", "resp_1", "msg_1", "served"):
        value = model if name == "served" else name + uuid4().hex
        response.chunks = [chunk.replace(f'"{name}"'.encode(), f'"{value}"'.encode()) for chunk in response.chunks]
    response.headers = {"x-request-id": f"req_{uuid4().hex}"}
    return response


def list_finished_events(api):
    return [event for event in api.get_records() if event.error_type != "process_died"]


def iter_cases():
    """Yield a name, the path, the request, and the upstream's responses."""
    for is_streamed in (False, True):
        for path, alias, factory in (
            ("/v1/chat/completions", "gpt", CHAT),
            ("/v1/chat/completions", "claude", MESSAGES),
            ("/v1/messages", "claude", MESSAGES),
            ("/v1/messages", "gpt", RESPONSES),
            ("/v1/responses", "gpt", RESPONSES),
            ("/v1/responses", "claude", MESSAGES),
            ("/anthropic/v1/messages", "claude", MESSAGES),
        ):
            body = {"input": "Hello", "user": "u1"} if "responses" in path else PROMPT
            response = factory.build_stream() if is_streamed else factory.build_response()
            yield f"{path} {alias} {is_streamed}", path, body | {"model": alias, "stream": is_streamed}, [response]
    embedding = MockResponse([json.dumps(EMBEDDING | {"usage": {"prompt_tokens": 11, "total_tokens": 11}}).encode()])
    yield "embedding", "/v1/embeddings", {"model": "embedder", "input": "Hello", "user": "u1"}, [embedding]
    document = {"type": "image_url", "image_url": "data:image/png;base64,AAAA"}
    pages = MockResponse([json.dumps({"pages": [], "model": "served", "usage_info": {"pages_processed": 1}}).encode()])
    yield "ocr", "/v1/ocr", {"model": "ocr", "document": document, "user": "u1"}, [pages]
    request = PROMPT | {"model": "gpt"}
    yield "error", "/v1/chat/completions", request, [build_error_response(400)]
    yield "retry", "/v1/chat/completions", request, [build_error_response(500), CHAT.build_response()]
    stalled = CHAT.build_truncated_stream("stall")
    yield "cancel", "/v1/chat/completions", request | {"stream": True}, [stalled]


def test_each_call_through_the_real_proxy_counts_once(proxy, journal, db):
    expected, attempt_count = {}, 0
    with tokenbook.testing.capture() as caller_events:
        for index, (name, path, body, responses) in enumerate(iter_cases()):
            provider, model = PROVIDERS[body["model"]], MODELS[body["model"]]
            proxy.upstreams[provider].set_responses(*(add_real_ids(response, model) for response in responses))
            headers = {"authorization": f"Bearer sk-key{index}", "anthropic-version": "2023-06-01"}
            with (
                tokenbook.tags(tenant="acme", step=name),
                proxy.client.stream("POST", path, json=body, headers=headers) as response,
            ):
                assert next(response.iter_bytes()) if name == "cancel" else response.read()
            assert response.status_code == (400 if name == "error" else 200), response.text
            input_tokens = None if name in ("error", "cancel", "ocr") else 11
            expected[name] = [(provider, model, input_tokens, bool(input_tokens), "search", f"key{index}", "u1")]
            attempt_count += len(responses)
        wait_until(lambda: len(list_finished_events(proxy.api)) >= attempt_count, 30)
    for events in (caller_events, proxy.api.get_records()):
        store_usage_events(db, events)
    rows = db.query_rows(
        "SELECT step, groupArray((provider, model, billed_input_tokens, ifNull(billed_cost_usd, 0) > 0, tags['team'],"
        " tags['key'], user_id)) AS calls FROM usage_events WHERE tenant = 'acme' GROUP BY step"
    )
    assert {row["step"]: row["calls"] for row in rows} == expected
    assert db.query_value("SELECT count() FROM usage_events") == attempt_count
