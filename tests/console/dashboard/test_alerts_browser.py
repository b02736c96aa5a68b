"""Alerts, silences and acknowledgements in real Chromium, with the worker's alert tasks and a webhook."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.console.dashboard.conftest import open_admin_page
from tests.ledger.alerts.harness import build_rule_toml, make_cost_event
from tests.support.ledger import store_usage_events
from tests.support.processes import start_worker_thread, wait_until
from tokenbook_stream.tasks.alerts import create_alert_tasks


@pytest.mark.slow
def test_an_admin_acknowledges_an_alert_silences_its_escalation_and_ends_the_silence(
    browser, url, db, tmp_path, receiver, builtin_broker, topic
):
    def store_cost(dollars):
        store_usage_events(db, [make_cost_event(dollars, datetime.now(UTC) - timedelta(seconds=1), tenant="acme")])

    def list_received_types():
        return [request.parse_json()["type"] for request in receiver.get_requests("hook")]

    def submit_form(link_name, button_name, expected_message):
        page.get_by_role("link", name=link_name, exact=True).first.click()
        page.get_by_label("Reason", exact=True).fill("Load test")
        page.get_by_role("button", name=button_name).click()
        expect(page.get_by_role("status").first).to_contain_text(expected_message)

    rule = build_rule_toml(window="1h", extra_toml='group_by = "tenant"\nabove = { warning = 10, critical = 50 }')
    (tmp_path / "rules.toml").write_text(rule + receiver.build_channels_toml("hook"))
    store_cost(13)
    with start_worker_thread(db, builtin_broker.servers, topic, tasks=create_alert_tasks(db, tmp_path / "rules.toml")):
        wait_until(lambda: list_received_types() == ["alert.firing"])
        with open_admin_page(browser, url, "/alerts") as page:
            submit_form("Acknowledge", "Acknowledge", "Acknowledged until")
            wait_until(lambda: list_received_types()[1:] == ["alert.acknowledged"])
            submit_form("Silence", "Silence", "It matches 1 firing alert.")
            store_cost(40)
            expect(page.locator("#firing [data-value=current]")).to_contain_text("$53.00")
            wait_until(lambda: db.query_value("SELECT count() FROM alert_history WHERE state = 'escalated'"))
            page.reload()
            expect(page.locator("#history")).to_contain_text("Silenced")
            assert len(list_received_types()) == 2
            submit_form("End now", "End now", "The silence has ended.")
            wait_until(lambda: list_received_types()[2:] == ["alert.escalated"])
