import inspect
import json

import httpx2
import openai
import pytest

import tokenbook

RESPONSE_BODY = {"id": "c1", "model": "gpt-4o", "choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}


def test_a_wrapped_sdk_call_reaches_kafka_without_init(read_kafka_records):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=RESPONSE_BODY))
    client = openai.OpenAI(
        api_key="dummy", base_url="http://gateway.test/v1", http_client=httpx2.Client(transport=transport)
    )
    assert tokenbook.wrap(client, provider="openai", account="main") is client
    with tokenbook.tags(tenant="acme"):
        client.chat.completions.create(model="gpt-4o", messages=[])
    assert tokenbook.flush(60)
    (event,) = map(json.loads, read_kafka_records())
    assert (event["tenant"], event["account"], event["billed_input_tokens"]) == ("acme", "main", 9)


def test_init_loads_no_heavy_library_and_leaves_no_file(processes, closed_port_address, journal):
    code = f"""
        tokenbook.init(service="api", kafka={closed_port_address!r})
        assert tokenbook.flush(60)
        print([name for name in ("pydantic", "confluent_kafka", "asyncio", "ssl") if name in sys.modules])
    """
    result = processes.run_script(code)
    assert (result.stdout, result.stderr, journal.exists()) == ("[]\n", "", False)


def test_every_public_name_exists():
    assert all(getattr(tokenbook, name) for name in tokenbook.__all__)


def test_annotations_of_every_public_function_can_be_evaluated():
    """`inspect.signature`, `help` and `mock.create_autospec` evaluate deferred annotations."""
    functions = [value for name in tokenbook.__all__ if inspect.isfunction(value := getattr(tokenbook, name))]
    assert tokenbook.init in functions
    for function in functions:
        assert inspect.signature(function).return_annotation is not inspect.Signature.empty


def test_an_invalid_variable_raises_instead_of_losing_events(journal, monkeypatch):
    monkeypatch.setenv("TOKENBOOK_URL", "ledger.test")
    for entry_point in (tokenbook.init, lambda: tokenbook.wrap(httpx2.Client()), lambda: tokenbook.record("pinecone")):
        with pytest.raises(ValueError, match="URL must look like"):
            entry_point()


def test_import_does_not_load_the_modules_that_init_configures(processes):
    code = 'print([name for name in ("budgets", "estimates", "prompts") if f"tokenbook.{name}" in sys.modules])'
    assert processes.run_script(code).stdout == "[]\n"
