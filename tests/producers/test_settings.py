import pytest

from tokenbook import settings, tap


def test_kafka_properties_come_from_variables_then_arguments(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_KAFKA", "broker:9092")
    monkeypatch.setenv("TOKENBOOK_KAFKA_SECURITY_PROTOCOL", "SASL_SSL")
    monkeypatch.setenv("TOKENBOOK_KAFKA_SASL_USERNAME", "from-variable")
    assert settings.build_kafka_config("other:9092", {"sasl.username": "me", "enable.sparse.connections": False}) == {
        "bootstrap.servers": "other:9092",
        "security.protocol": "SASL_SSL",
        "sasl.username": "me",
        "enable.sparse.connections": "false",
    }


def test_kubernetes_service_variables_are_not_kafka_properties(monkeypatch):
    for name in ("PORT", "SERVICE_HOST", "SERVICE_PORT_TCP", "PORT_9092_TCP_ADDR", "BOOTSTRAP_SERVICE_PORT"):
        monkeypatch.setenv(f"TOKENBOOK_KAFKA_{name}", "9092")
    monkeypatch.setenv("TOKENBOOK_KAFKA_SASL_KERBEROS_SERVICE_NAME", "kafka")
    assert set(settings.build_kafka_config()) == {"bootstrap.servers", "sasl.kerberos.service.name"}


def test_acknowledgements_cannot_be_weakened():
    config = settings.build_producer_config({"acks": "0", "enable.idempotence": "false"})
    assert (config["acks"], config["enable.idempotence"]) == ("all", True)


def test_arguments_override_variables_and_kafka_overrides_the_api(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_URL", " https://Ledger.test/v1/events/ ")
    assert settings.resolve_settings().destination == "https://ledger.test"
    monkeypatch.setenv("TOKENBOOK_KAFKA", "b:1, A:1,")
    assert settings.resolve_settings().destination == "kafka://a:1,b:1/tokenbook.usage"
    destination = settings.resolve_settings(url="http://other.test:8000/ledger/").destination
    assert destination == "http://other.test:8000/ledger"


def test_the_repr_contains_no_secret():
    resolved = settings.resolve_settings(kafka="b:1", token="secret", kafka_options={"sasl.password": "secret"})
    assert "secret" not in repr(resolved)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("URL", "ledger.test", "must look like"),
        ("URL", "https://me:secret@ledger.test", "no user name"),
        ("URL", "https://ledger.test:port", "must look like"),
        ("KAFKA", "http://broker:9092", "broker-1:9092"),
        ("KAFKA", "9092", "broker-1:9092"),
        ("TOPIC", "my topic", "letters, digits"),
        ("JOURNAL_MAX_MB", "2GB", "positive integer"),
    ],
)
def test_an_invalid_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(f"TOKENBOOK_{name}", value)
    with pytest.raises(ValueError, match=message) as raised:
        settings.resolve_settings()
    assert "secret" not in str(raised.value)


def test_hosts_come_from_the_variable_then_the_argument(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_HOSTS", " gateway:8443 = openai, proxy=azure,")
    assert settings.resolve_hosts({"proxy": "anthropic"}) == {"gateway:8443": "openai", "proxy": "anthropic"}
    monkeypatch.setenv("TOKENBOOK_HOSTS", "gateway")
    with pytest.raises(ValueError, match="host=provider"):
        settings.resolve_hosts()


@pytest.mark.parametrize("hosts", ["gateway=openai", {"*.internal": "openai"}, {"gateway:port": "openai"}])
def test_invalid_hosts_are_rejected(hosts):
    with pytest.raises(ValueError, match=r"llm\.internal:8443"):
        tap.configure_gateways(settings.resolve_hosts(hosts))
