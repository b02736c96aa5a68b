from dataclasses import replace

import pytest

from tests.console.dashboard.html_text import extract_rows, extract_text
from tests.console.dashboard.sample_ledger import build_bill_csv
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.dashboard.pages import audit


def apply_correction(api, operation, body):
    confirmation = api.post(f"/v1/corrections/{operation}/preview", json=body).raise_for_status().json()["confirm"]
    api.post(f"/v1/corrections/{operation}", json=body | confirmation | {"reason": "Ticket 9"}).raise_for_status()


@pytest.mark.slow
def test_the_log_has_the_old_and_new_values_of_each_operation(api, db, monkeypatch):
    store_usage_events(db, [make_usage_event(tenant="acne", user_id="user-41")])
    api.post("/v1/reconciliation", files={"file": ("bill.csv", build_bill_csv("2026-03-10", "3"))}).raise_for_status()
    (bill,) = api.get("/v1/bills").json()["bills"]
    api.delete(f"/v1/bills/{bill['bill']}").raise_for_status()
    apply_correction(api, "retag", {"where": {"tenant": "acne"}, "set": {"tenant": "acme"}})
    apply_correction(api, "erase", {"tenant": "acme", "user_id": "user-41"})

    page = api.get("/audit").text
    assert sorted(extract_rows(page)) == [
        "openai 2026-03: usage $0.00 $3.00",
        "openai 2026-03: usage $3.00 $0.00",
        "tenant acne acme",
        "user_id (an id) erased",
    ]
    assert "Ticket 9" in page
    assert "user-41" not in page

    monkeypatch.setattr(audit, "ENTRIES", replace(audit.ENTRIES, page_size=1))
    first, second = (extract_text(api.get(f"/audit?kind=corrections&audit.page={number}").text) for number in (1, 2))
    assert ("User erased" in first, "Calls retagged" in first, "1 to 1 of 2" in first) == (True, False, True)
    assert ("User erased" in second, "Calls retagged" in second, "2 to 2 of 2" in second) == (False, True, True)
