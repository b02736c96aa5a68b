import html
import re

import pytest

from tests.ledger.billing.sample_bills import build_sheet, make_call
from tests.support.ledger import store_usage_events

SCOPE = "from=2026-03-01&to=2026-04-01&provider=openai&account=prod&back=%2Fmonths%2F2026-03"
FIELDS = {"account": "prod", "first_day": "2026-03-01", "last_day": "2026-03-31"}


def post_bill(api, content, **fields):
    return api.post(f"/reconciliation?{SCOPE}", data=FIELDS | fields, files={"file": ("bill.csv", content)})


def find_digest(response):
    return re.search(r'name="digest" value="(\w+)"', response.text)[1]


@pytest.mark.slow
def test_an_import_is_previewed_confirmed_and_removed_within_the_same_scope(api, db):
    store_usage_events(db, [make_call(2, usd=4, account="prod"), make_call(2, usd=1, account="prod", model="unlisted")])
    content, options = build_sheet((2, 100)), {"currency": "EUR", "exchange_rate": "1 EUR = 1.10 USD"}
    preview = post_bill(api, content, **options)
    assert "Converted to dollars from 100.00 EUR" in preview.text
    assert re.search(r'id="metered">.*≥', preview.text)
    confirmation = options | {"step": "confirm", "digest": find_digest(preview)}
    assert "changed since the preview" in post_bill(api, build_sheet((2, 1)), **confirmation).text
    assert api.get("/v1/bills").json() == {"bills": []}

    assert post_bill(api, content, **confirmation).json()["location"] == f"/reconciliation?{SCOPE}"
    page = html.unescape(api.get(f"/reconciliation?{SCOPE}").text)
    assert 'href="/months/2026-03?provider=openai&account=prod"' in page
    import_url = re.search(r'href="([^"]+)">Remove<', page)[1]
    removal = {"operation": "remove", "digest": find_digest(api.get(import_url))}
    assert "Enter a reason" in api.post(import_url, data=removal).text
    assert api.post(import_url, data=removal | {"reason": "Wrong"}).json()["location"] == f"/reconciliation?{SCOPE}"
    assert "Restore this import" in api.get(import_url).text


@pytest.mark.slow
def test_a_rounded_gap_has_the_exact_amount_as_its_hover_text(api, db):
    store_usage_events(db, [make_call(2, usd="4.00123", account="prod")])
    assert 'title="$95.99877">$96.00<' in post_bill(api, build_sheet((2, 100))).text


def test_an_invalid_field_gets_its_error_and_the_others_keep_their_values(api):
    page = post_bill(api, build_sheet((2, 1)), exchange_rate="1.08", last_day="2026-02-01").text
    assert re.findall(r'name="(\w+)"[^>]* aria-invalid', page) == ["last_day", "exchange_rate"]
    assert re.search(r'name="account"[^>]* value="prod"', page)
