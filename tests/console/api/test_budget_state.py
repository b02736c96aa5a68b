import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from fastapi.testclient import TestClient

from tests.ledger.alerts.harness import make_cost_event
from tests.ledger.budgets.builders import make_budget, store_budgets
from tests.producers.processes import ProcessRunner
from tests.support.console import ADMIN_TOKEN, build_auth_headers
from tests.support.ledger import store_usage_events
from tests.support.processes import start_worker_thread, wait_until
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import create_listener, serve_in_background
from tokenbook_ledger.budgets.enforcement import snapshot
from tokenbook_ledger.storage.progress import ProgressRecorder, load_freshness
from tokenbook_schemas.budget_protocol import ScopeFilter

USD = 10**9
ODD_NAME = "o'neil \"\\ é\0"


def post_claims(api, *claims, headers=None, **fields):
    response = api.post("/v1/budgets/state", json={"claims": claims, **fields}, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def build_claim(tenant=None, feature=None, user_id=None, **fields):
    return {"scope": [tenant, feature, user_id], **fields}


def record_progress(db, data_through):
    ProgressRecorder(db, "usage").record_offsets(data_through, {0: 0}, {0: 0})


def test_a_token_learns_only_about_the_scopes_that_it_names_and_may_see(api, db, services):
    store_budgets(
        db,
        make_budget("each", tenant="*"),
        make_budget("large-monthly", 12, "month", tenant="large"),
        make_budget("large-daily", 100, tenant="large"),
        make_budget("users", 3, "week", tenant="*", user_id="*"),
    )
    now = datetime.now(UTC)
    costs = {"hidden": 10, "large": 5, ODD_NAME: 1}
    store_usage_events(db, [make_cost_event(cost, now, tenant=name, user_id="ann") for name, cost in costs.items()])
    record_progress(db, now)
    claims = [build_claim("large"), build_claim("large", user_id="ann"), build_claim(ODD_NAME), build_claim()]
    headers = build_auth_headers(services.tokens.create_token("service", "ingest", None, "test"))
    body = wait_until(lambda: (state := post_claims(api, *claims, headers=headers))["filter_bits"] and state)
    summaries = [
        grant["budget"] and (grant["budget"]["name"], grant["budget"]["spent_usd"]) for grant in body["grants"]
    ]
    assert summaries == [("large-monthly", "5"), ("users", "5"), ("each", "1"), None]
    assert body["scope_fields"] == [["tenant"], ["tenant", "user_id"]]
    assert "hidden" not in str(body)
    near_limit = ScopeFilter.decode(body["filter_salt"], body["filter_bits"])
    assert [(name, None, None) in near_limit for name in costs] == [True, False, False]
    assert post_claims(api, filter_salt=body["filter_salt"])["filter_bits"] is None

    headers = build_auth_headers(services.tokens.create_token("customer", "ingest", "large", "test"))
    body = post_claims(api, *claims, headers=headers)
    assert [(grant["is_permitted"], bool(grant["budget"])) for grant in body["grants"]] == [
        *[(True, True)] * 2,
        *[(False, False)] * 2,
    ]
    assert body["filter_salt"] is None

    tomorrow = post_claims(api, build_claim("hidden"), time=time.time() + 86_400)["grants"][0]["budget"]
    assert tomorrow["spent_usd"] == "0"
    for invalid, status in [({"time": 0}, 400), ({"claims": [build_claim("a")] * 501}, 422)]:
        assert api.post("/v1/budgets/state", json=invalid).status_code == status


def test_consoles_share_grants_until_the_ledger_has_passed_their_use(api, db, services, monkeypatch):
    monkeypatch.setattr(snapshot, "_FRESHNESS_TTL_SECONDS", 0)
    store_budgets(db, make_budget("all", 100))
    consoles = [api, TestClient(create_app(services), headers=build_auth_headers(ADMIN_TOKEN))]

    def request_grant(lease_id):
        claim = build_claim(lease_id=lease_id, requested_nanousd=1000 * USD, reserve_nanousd=1)
        return post_claims(consoles[lease_id % 2], claim)["grants"][0]["granted_nanousd"]

    with ThreadPoolExecutor(2) as pool:
        assert 0 < sum(pool.map(request_grant, range(1, 7))) <= 102 * USD

    amounts = {"used_nanousd": 200 * USD, "acknowledged_nanousd": 200 * USD}
    post_claims(api, build_claim(lease_id=1, **amounts), sequence=2, is_final=True)
    post_claims(api, build_claim(lease_id=1), sequence=1)  # delayed in the network
    assert request_grant(7) == 0
    record_progress(db, datetime.now(UTC) + timedelta(seconds=1))
    assert request_grant(7) > 0


JOB_SCRIPT = """
import httpx2
tokenbook.init(enforce_budgets=True)
reply = {"model": "gpt-4o", "choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 25_000}}
client = tokenbook.wrap(httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply))))
call_count = 0
with tokenbook.tags(tenant="acme"):
    try:
        while call_count < 100:
            client.post("https://api.openai.com/v1/chat/completions", json={"model": "gpt-4o", "messages": []})
            call_count += 1
    except tokenbook.BudgetExceeded:
        print(call_count)
"""


@pytest.mark.slow
def test_two_processes_stop_at_the_limit_and_a_later_job_makes_no_call(services, db, builtin_broker, topic, tmp_path):
    """A call costs $0.25."""
    store_budgets(db, make_budget("acme", 2, "month", tenant="acme"))
    listener, runner = create_listener("127.0.0.1", 0), ProcessRunner(tmp_path)
    variables = {"TOKENBOOK_URL": f"http://127.0.0.1:{listener.getsockname()[1]}", "TOKENBOOK_TOKEN": ADMIN_TOKEN}
    variables["TOKENBOOK_JOURNAL"] = str(tmp_path / "journal")
    with (
        closing(runner),
        start_worker_thread(db, builtin_broker.servers, topic),
        serve_in_background(create_app(services), listener),
    ):
        wait_until(lambda: load_freshness(db).data_through)
        command = sys.executable, runner.write_script(JOB_SCRIPT)
        jobs = [runner.spawn(*command, **variables) for _ in range(2)]
        call_count = sum(int(job.communicate()[0]) for job in jobs)
        assert 8 <= call_count <= 10
        assert runner.spawn(*command, **variables).communicate()[0] == "0\n"
