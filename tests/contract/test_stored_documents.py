"""Documents and ids that existing ledgers hold, and that later versions must read and reproduce."""

import hashlib
import json

from tests.contract import dataset
from tests.contract.normalization import normalize_json
from tests.contract.snapshot import assert_snapshot


def load_documents(session, sql):
    return [json.loads(document) for (document,) in session.run_sql(sql)]


def load_rule_alerts(session):
    """Excludes the test alert, which resolves after one minute, and all changes after the first of each alert."""
    sql = "SELECT body FROM alert_changes WHERE state = 'firing' AND rule != 'tokenbook-test'"
    return sorted(load_documents(session, sql), key=lambda alert: (alert["rule"], sorted(alert["labels"].items())))


def compute_digest(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def test_stored_alert_changes(populated_session):
    alerts = load_rule_alerts(populated_session)
    # The revision depends on how many evaluation rounds the alerts were spread over.
    documents = [normalize_json(alert) | {"revision": type(alert["revision"]).__name__} for alert in alerts]
    for document in documents:
        document["incident_keys"] = [len(key) for key in document["incident_keys"]]  # they depend on the ledger's id
    assert_snapshot("stored_alerts.alert_changes", documents)


def test_stored_alert_identities(populated_session):
    """A changed identity or `alert_id` would resolve every open alert and fire it again."""
    [[ledger_uuid]] = populated_session.run_sql("SELECT argMin(id, (at, id)) FROM schema_migrations")
    alerts = load_rule_alerts(populated_session)
    identities = {alert["rule"]: normalize_json(alert["identity"]) for alert in alerts}
    assert_snapshot("stored_alerts.identities", identities)
    for alert in alerts:
        assert alert["alert_id"] == compute_digest(ledger_uuid[:8], alert["rule"], alert["identity"], alert["labels"])
        assert alert["id"] == f"msg_{compute_digest(alert['alert_id'], alert['revision'])}"


def test_stored_alert_rule_set(populated_session):
    [[digest, body]] = populated_session.run_sql("SELECT digest, body FROM alert_rule_sets ORDER BY at DESC LIMIT 1")
    assert_snapshot("stored_alerts.alert_rule_sets", {"digest": digest, "body": json.loads(body)})


def test_stored_closed_month(populated_session):
    [document] = load_documents(populated_session, "SELECT document FROM closed_months")
    # These arrays are in the order of a GROUP BY without ORDER BY.
    document["snapshot"] |= {key: sorted(document["snapshot"][key]) for key in ("metered", "daily", "bills")}
    assert_snapshot("stored_statements.closed_months", normalize_json(document))


def test_stored_month_revenue(populated_session):
    documents = load_documents(populated_session, "SELECT document FROM month_revenues")
    assert_snapshot("stored_statements.month_revenues", documents)


def test_stored_rate_card(populated_session):
    """`own` is compared as text, because the card's id is a hash of that text and of the list prices' id."""
    sql = "SELECT id, list_prices, own, text FROM rate_cards FINAL WHERE text != ''"
    [[card_id, list_prices_id, own, text]] = populated_session.run_sql(sql)
    assert text == dataset.RATE_CARD
    assert_snapshot("stored_rates.rate_cards", {"id": card_id, "list_prices": list_prices_id, "own": own})
