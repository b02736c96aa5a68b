import pytest

from tokenbook_console.local.settings import load_console_settings, load_query_capacity
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.limits import DEFAULT_TOPIC


def test_reads_the_variables_and_omits_the_token_from_its_repr(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_TOKEN", "dummy-secret")
    monkeypatch.setenv("TOKENBOOK_TOPIC", "usage")
    settings = load_console_settings()
    assert (settings.token, settings.topic) == ("dummy-secret", "usage")
    assert "dummy-secret" not in f"{settings} {settings!r}"


def test_ignores_empty_lowercase_and_unprefixed_variables(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_TOPIC", "")
    for name in ("tokenbook_token", "token", "TOKEN", "topic", "TOPIC"):
        monkeypatch.setenv(name, "unrelated")
    settings = load_console_settings()
    assert (settings.token, settings.topic) == ("", DEFAULT_TOPIC)


def test_a_configured_query_limit_is_not_lowered_to_fit_the_machine(migrated_db, monkeypatch):
    monkeypatch.setenv("TOKENBOOK_QUERY_MEMORY_MIB", "10000000")
    monkeypatch.setenv("TOKENBOOK_QUERY_CONCURRENCY", "")
    limits = load_query_capacity(migrated_db).limits
    assert (limits.memory_mib, limits.concurrency) == (10_000_000, 4)


@pytest.mark.parametrize("value", ["0", "2G"])
def test_an_invalid_query_limit_names_its_variable(monkeypatch, value):
    monkeypatch.setenv("TOKENBOOK_QUERY_MEMORY_MIB", value)
    with pytest.raises(UserError, match=f"TOKENBOOK_QUERY_MEMORY_MIB is '{value}'"):
        load_query_capacity(None)
