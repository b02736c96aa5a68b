import re

import pytest

from tests.console.dashboard.html_text import extract_field_errors, extract_hidden_values, extract_rows, extract_text
from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event, store_usage_events


def test_a_secret_is_shown_once_and_creation_and_revocation_are_audited(api):
    response = api.post("/tokens", data={"name": " finance ", "scope": "read", "tenant": "acme"})
    (secret,) = re.findall(r"tb_[\w-]{43}", response.text)
    assert response.headers["cache-control"] == "no-store"
    assert api.get("/session", headers=build_auth_headers(secret)).json() == {"name": "finance"}
    page = api.get("/tokens").text
    assert secret not in page
    assert extract_rows(page)[0].startswith("finance read acme")

    form = extract_hidden_values(api.get("/tokens/finance").text) | {"reason": "Left the company"}
    assert api.post("/tokens/finance", data=form).json()["message"] == "Revoked finance."
    assert api.get("/session", headers=build_auth_headers(secret)).status_code == 401
    audit_text = extract_text(api.get("/audit?kind=tokens").text)
    assert re.search(r"admin Token revoked finance Left the company .* admin Token created finance", audit_text)


def test_invalid_input_is_shown_beside_its_field_and_creates_nothing(api, services):
    for changes, field in [
        ({"name": "a b"}, "name"),
        ({"name": "admin"}, "name"),
        ({"scope": "root"}, "scope"),
        ({"scope": "admin", "tenant": "acme"}, "tenant"),
    ]:
        page = api.post("/tokens", data={"name": "new", "scope": "read", "tenant": ""} | changes).text
        assert list(extract_field_errors(page)) == [field]
    assert services.tokens.list_tokens() == []


def test_revoking_the_sessions_own_token_requires_its_name(api, services):
    api.headers.update(build_auth_headers(services.tokens.create_token("ada", "admin", None, "test")))
    form = extract_hidden_values(api.get("/tokens/ada").text) | {"reason": "Rotation"}
    assert list(extract_field_errors(api.post("/tokens/ada", data=form).text)) == ["confirmed_name"]
    assert api.post("/tokens/ada", data=form | {"confirmed_name": "ada"}).json()["message"] == "Revoked ada."
    assert api.get("/tokens").status_code == 401


def test_an_old_confirmation_does_not_revoke_a_new_token_of_the_same_name(api, services):
    services.tokens.create_token("checkout", "ingest", None, "test")
    form = extract_hidden_values(api.get("/tokens/checkout").text) | {"reason": "Leaked"}
    api.delete("/v1/tokens/checkout?reason=Rotation")
    services.tokens.create_token("checkout", "ingest", None, "test")
    assert "was replaced" in api.post("/tokens/checkout", data=form).text
    assert len(services.tokens.list_tokens()) == 1
    assert "Rotation" in api.get("/audit?kind=tokens").text


@pytest.mark.slow
def test_a_token_for_a_tenant_without_calls_gets_a_warning(api, db):
    store_usage_events(db, [make_usage_event(tenant="acme")])
    for tenant, expected_warning in [("acme", False), ("Acme", True)]:
        page = api.post(
            "/tokens", data={"name": f"{tenant}-{expected_warning}", "scope": "read", "tenant": tenant}
        ).text
        assert ("No stored call has this tenant" in page, "Copy the secret now" in page) == (expected_warning, True)
