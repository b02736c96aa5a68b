from unittest.mock import Mock

from clickhouse_connect.driver.exceptions import OperationalError
from fastapi.testclient import TestClient

from tests.console.dashboard.html_text import extract_text
from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event
from tokenbook_ledger.access import tokens
from tokenbook_ledger.errors import Unavailable


def test_each_refusal_is_counted_by_cause_and_token_without_a_secret_or_payload(api, services, db, monkeypatch):
    scopes = {"checkout": "ingest", "reader": "read", "old": "ingest"}
    secrets = {name: services.tokens.create_token(name, scope, None, "test") for name, scope in scopes.items()}
    services.tokens.revoke_token("old", "test")
    client, event = TestClient(api.app, raise_server_exceptions=False), make_usage_event(fixed_ts=True)

    def post(path="/v1/events", token="checkout", content=event.model_dump_json(), **headers):  # noqa: B008
        headers |= build_auth_headers(secrets.get(token, token)) if token else {}
        return client.post(path, content=content, headers=headers).status_code

    assert post() == 200
    for _ in range(2):
        post(content=event.model_dump_json().replace('"ok"', '"private-value"'))
    post(content=event.model_dump_json().replace("{", '{"private_tokens":5,', 1))
    post("/v1/events?invalid=private-value")
    post(content=b"\n" * 150_001)
    for token in (None, "private-secret", "old", "reader"):
        post(token=token)
    post("/v1/traces")
    post("/v1/logs", content=b"private-value", **{"Content-Type": "application/json"})
    post("/v1/tokens")
    with monkeypatch.context() as patch:
        patch.setattr(services.publisher, "publish", Mock(side_effect=[Unavailable("down"), ValueError]))
        assert (post(), post()) == (503, 500)
        patch.setattr(tokens, "_MIN_RELOAD_INTERVAL_S", -1)
        patch.setattr(db, "query_rows", Mock(side_effect=OperationalError("down")))
        post(token="private-secret")

    status = api.get("/v1/status").json()
    assert {tuple(row.values())[:-1] for row in status["refusals"]} == {
        ("/v1/events", 422, "invalid_event", "status", "checkout", 2),
        ("/v1/events", 422, "invalid_event", "", "checkout", 1),
        ("/v1/events", 422, "invalid_request", "", "checkout", 1),
        ("/v1/events", 413, "too_large", "", "checkout", 1),
        ("/v1/events", 401, "missing_token", "", "", 1),
        ("/v1/events", 401, "invalid_token", "", "", 1),
        ("/v1/events", 401, "revoked_token", "", "old", 1),
        ("/v1/events", 403, "insufficient_scope", "", "reader", 1),
        ("/v1/traces", 415, "unsupported_encoding", "", "checkout", 1),
        ("/v1/logs", 400, "invalid_request", "", "checkout", 1),
        ("/v1/events", 503, "kafka_unavailable", "", "checkout", 1),
        ("/v1/events", 500, "internal_error", "", "checkout", 1),
        ("/v1/events", 503, "clickhouse_unavailable", "", "", 1),
    }
    text = extract_text(api.get("/pipeline?refusals.search=invalid+event").text)
    assert "Refused requests 14" in text
    assert "Ingest API Degraded" in text
    assert "Invalid event status 422 checkout /v1/events" in text
    assert db.query_value("SELECT count() FROM ingest_refusals") == 0, "a request writes nothing"
    services.refusals.save_counts(db)
    stored = str(db.query_rows("SELECT * FROM ingest_refusals"))
    assert "checkout" in stored
    assert not any(text in stored for text in ("private", *secrets.values()))
