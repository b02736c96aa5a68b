import pytest

from tokenbook.dialects import hosts
from tokenbook.gateway.upstreams import DEFAULT_UPSTREAMS, resolve_upstreams


def test_each_default_upstream_is_named_after_the_provider_of_its_host():
    upstreams = resolve_upstreams()
    assert [hosts.find_provider(upstream.host, "/") for upstream in upstreams.values()] == list(DEFAULT_UPSTREAMS)


def test_arguments_override_the_variable_which_overrides_the_defaults(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_GATEWAY_UPSTREAMS", "openai=http://127.0.0.1:1, groq=http://127.0.0.1:2,")
    upstreams = resolve_upstreams(["OpenAI = http://127.0.0.1:3/"])
    assert [upstreams[name].port for name in ("openai", "groq", "anthropic")] == [3, 2, None]


@pytest.mark.parametrize("proxy", ["http://127.0.0.1:1", "127.0.0.1:1"])
def test_only_https_upstreams_use_the_proxy_variables(proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy)
    monkeypatch.setenv("no_proxy", "api.groq.com")
    upstreams = resolve_upstreams(["vllm=http://127.0.0.1:2"])
    assert [upstreams[name].proxy for name in ("openai", "groq", "vllm")] == ["http://127.0.0.1:1", None, None]


@pytest.mark.parametrize(
    ("entries", "expected_text"),
    [
        (["https://127.0.0.1/?key=secret"], "NAME=URL"),
        (["openai"], "NAME=URL"),
        (["a/b=http://127.0.0.1"], "NAME=URL"),
        (["openai=127.0.0.1:80"], "must start with https://"),
        (["openai=http://127.0.0.1:99999"], "must start with https://"),
        (["openai=http://user:secret@127.0.0.1"], "no user name"),
        (["azure=http://127.0.0.1:1", "Azure=http://127.0.0.1:2"], "azure@ACCOUNT"),
    ],
)
def test_an_invalid_upstream_is_explained_without_its_url(entries, expected_text):
    with pytest.raises(ValueError, match=expected_text) as error:
        resolve_upstreams(entries)
    assert "secret" not in str(error.value)
