import base64
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.channels import build_requests, resolve_target
from tokenbook_ledger.alerts.results import AlertChange
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.rules import Channel

WEBHOOK = Channel(name="hook", kind="webhook", url="http://127.0.0.1/hook", secret_env="SECRET")


def encode_secret(key):
    return f"whsec_{base64.b64encode(key).decode()}"


def test_webhook_has_one_signature_per_secret_and_only_the_public_fields():
    secrets, now = [encode_secret(b"a" * 24), encode_secret(b"b" * 32)], datetime.now(UTC)
    alert = Alert(
        id="msg_1",
        alert_id="a",
        state="firing",
        kind="rule",
        rule="r",
        severity="info",
        summary="é",
        started_at=now,
        at=now,
    )
    (request,) = build_requests(resolve_target(WEBHOOK, {"SECRET": " ".join(secrets)}), [alert], now)
    assert len(request.get_header("Webhook-signature").split()) == 2
    for secret in secrets:
        payload = Webhook(secret).verify(request.data, request.headers)
        assert list(payload["data"]) == [*AlertChange.model_fields, "text"]


@pytest.mark.parametrize("secret", [encode_secret(b"a" * 23), encode_secret(b"a" * 24) + "!"])
def test_short_or_malformed_signing_secret_is_rejected(secret):
    with pytest.raises(UserError, match="24 or more bytes in base64"):
        resolve_target(WEBHOOK, {"SECRET": f"{encode_secret(b'b' * 32)} {secret}"})
