import asyncio
import gc
import json
import pickle
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tokenbook
from tests.support.processes import wait_until
from tokenbook import budgets, faults
from tokenbook.budgets import (
    BudgetExceeded,
    BudgetPending,
    admit_call,
    check_budget,
    configure_budgets,
    lease,
    leases,
    poller,
    unchecked_calls,
)
from tokenbook.budgets import enforcer as enforcer_module
from tokenbook.budgets.enforcer import Clock, Enforcer
from tokenbook.refusal import Refused
from tokenbook.tap.budget_waits import call_with_waits, reserve_budget
from tokenbook_schemas.budget_protocol import ScopeFilter

USD = 10**9
NEAR_LIMIT_BITS = ScopeFilter.from_scopes("salt", [("acme", None, None)]).encode()


def build_response(request, spend_by_name, scope_fields=(["tenant"],)):
    """Each scope has a limit of $10 a day, and is granted $1 until it is spent."""
    resets_at = datetime.fromtimestamp(request["time"], UTC) + timedelta(hours=1)
    grants = []
    for claim in request["claims"]:
        spent_usd = spend_by_name.get("/".join(filter(None, claim["scope"])), 0)
        budget = {"name": "each", "period": "day", "limit_usd": "10", "spent_usd": str(spent_usd)}
        budget |= {"spent_is_partial": False, "resets_at": resets_at.isoformat()}
        grant = {"is_permitted": True, "budget": budget, "idle_grant_nanousd": USD, "outage_nanousd": USD}
        granted = claim["used_nanousd"] + USD * (spent_usd < 10)
        grants.append(grant | {"granted_nanousd": granted, "unpriced_call_nanousd": USD // 4})
    return {
        "grants": grants,
        "rates": [{"output_tokens": 1000.0} if key.get("model") == "priced" else {} for key in request["rate_keys"]],
        "scope_fields": scope_fields,
        "filter_salt": "salt",
        "filter_bits": NEAR_LIMIT_BITS,
        "clock_skew_seconds": 0,
        "data_through": "2026-03-10T12:00:00Z",
    }


class BudgetStateHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        server.may_respond.wait()
        self.send_response(server.status if self.headers["Authorization"] == "Bearer dummy" else 401)
        self.end_headers()
        response = build_response(request, server.spend_by_name, server.scope_fields) | server.overrides
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _reset_budgets(monkeypatch):
    for name, value in {"enforcing": None, "_url_and_token": (None, None), "_pollers": {}}.items():
        monkeypatch.setattr(budgets, name, value)
    monkeypatch.setattr(faults, "_logged_at", {})
    monkeypatch.setattr(unchecked_calls, "max_calls", unchecked_calls.DEFAULT_MAX_CALLS)
    yield
    for running in budgets._pollers.values():
        running.stop()


@pytest.fixture
def console(monkeypatch):
    monkeypatch.setattr(lease, "STATUS_INTERVAL_SECONDS", 0.02)
    for name in ("MIN_INTERVAL_SECONDS", "RETRY_SECONDS"):
        monkeypatch.setattr(enforcer_module, name, 0.02)
    with ThreadingHTTPServer(("127.0.0.1", 0), BudgetStateHandler) as server:
        server.requests, server.status, server.may_respond = [], 200, threading.Event()
        server.spend_by_name, server.scope_fields, server.overrides = {"acme": 10, "42": 4}, [["tenant"]], {}
        server.may_respond.set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.may_respond.set()
        server.shutdown()


def admit_with_waits(**labels):
    return call_with_waits(lambda: reserve_budget(labels))


class ManualEnforcer(Enforcer):
    """Has no thread: a test runs each exchange."""

    def __init__(self):
        self.elapsed_seconds, self.wakeup_times = 0, []
        clock = Clock(lambda: self.elapsed_seconds, lambda: 1.8e9 + self.elapsed_seconds)
        super().__init__(lambda: self.wakeup_times.append(self.elapsed_seconds), clock)
        self.run_exchange()
        with pytest.raises(BudgetPending):  # a process's first call waits for its grant
            self.admit_call({"tenant": "first"})
        self.run_exchange()
        self.admit_call({"tenant": "first"}).record_events([])

    def run_exchange(self, *, has_budgets=True):
        exchange = self.begin_exchange(self.elapsed_seconds + 1)
        response = build_response(exchange.body, {"acme": 10})
        if not has_budgets:
            response["grants"] = [grant | {"budget": None} for grant in response["grants"]]
        self.finish_exchange(exchange, response)
        return exchange.body


def test_a_check_does_not_block_and_becomes_known_without_reserving(console):
    console.may_respond.clear()
    configure_budgets(enforce=True, url=console.url, token="dummy")
    wait_until(lambda: console.requests)
    assert check_budget("acme")[:2] == (True, False)
    console.may_respond.set()
    wait_until(lambda: check_budget("acme").known)
    assert not check_budget("acme")
    claims = [claim for request in console.requests for claim in request["claims"]]
    assert {(*claim["scope"], claim["reserve_nanousd"]) for claim in claims} == {("acme", None, None, 0)}


def test_the_current_tags_are_the_default_and_the_tightest_budget_is_returned(console):
    console.scope_fields, console.spend_by_name["42/ann"] = [["tenant"], ["tenant", "user_id"]], 7
    configure_budgets(url=console.url, token="dummy")
    with tokenbook.tags(tenant=42, feature="unbudgeted"):
        wait_until(lambda: check_budget(user_id="ann").known)
        assert (check_budget().remaining_usd, check_budget(user_id="ann").remaining_usd) == (6, 3)
    assert check_budget()[:3] == (True, True, None)
    assert "unbudgeted" not in json.dumps(console.requests)


def test_nothing_is_refused_or_fetched_without_opting_in(console):
    configure_budgets(url=console.url, token="dummy")
    assert admit_call({"tenant": "acme"}) is None
    assert not budgets._pollers
    wait_until(lambda: not check_budget("acme"))
    assert admit_call({"tenant": "acme"}) is None


def test_the_first_call_is_refused_until_the_spend_is_below_the_limit(console, monkeypatch):
    for name, value in {"ENFORCE_BUDGETS": "True", "URL": console.url, "TOKEN": "dummy"}.items():
        monkeypatch.setenv(f"TOKENBOOK_{name}", value)
    with pytest.raises(Refused, match=r"Budget 'each' is spent: \$10 of \$10 this day") as refusal:
        admit_with_waits(tenant="acme")
    unpickled = pickle.loads(pickle.dumps(refusal.value))
    assert (type(unpickled), unpickled.status, unpickled.reason) == (BudgetExceeded, refusal.value.status, "spent")
    assert admit_with_waits(tenant="42")
    console.spend_by_name = {}
    wait_until(lambda: check_budget("acme"))
    assert admit_with_waits(tenant="acme")


def test_an_async_wait_lets_other_tasks_run(console):
    console.may_respond.clear()
    configure_budgets(enforce=True, url=console.url, token="dummy")
    with pytest.raises(BudgetPending) as pending:
        admit_call({"tenant": "42"})

    async def wait_for_response():
        asyncio.get_running_loop().call_soon(console.may_respond.set)
        await pending.value.wait_async()

    asyncio.run(wait_for_response())
    assert check_budget().known


@pytest.mark.parametrize(
    ("status", "token", "message"),
    [(200, "wrong", "does not accept TOKENBOOK_TOKEN"), (405, "dummy", "older than"), (503, "dummy", "HTTP 503")],
)
def test_without_any_state_calls_are_allowed_and_the_cause_is_logged(console, caplog, status, token, message):
    console.status = status
    configure_budgets(enforce=True, url=console.url, token=token)
    assert admit_with_waits(tenant="acme")
    assert message in caplog.text


@pytest.mark.parametrize(("status", "overrides"), [(503, {}), (200, {"grants": "invalid"})])
def test_a_spent_budget_keeps_refusing_when_the_console_fails(console, status, overrides):
    configure_budgets(enforce=True, url=console.url, token="dummy")
    wait_until(lambda: not check_budget("acme"))
    console.status, console.overrides, request_count = status, overrides, len(console.requests)
    wait_until(lambda: len(console.requests) > request_count + 3)
    with pytest.raises(BudgetExceeded):
        admit_call({"tenant": "acme"})


def test_a_console_that_never_answers_delays_only_the_first_calls(console, monkeypatch):
    monkeypatch.setattr(poller, "REQUEST_TIMEOUT_SECONDS", 0.05)
    console.may_respond.clear()
    configure_budgets(enforce=True, url=console.url, token="dummy")
    assert admit_with_waits(tenant="acme")
    assert admit_call({"tenant": "acme"})


def test_a_skewed_clock_is_logged(console, caplog):
    console.overrides = {"clock_skew_seconds": -600}
    configure_budgets(url=console.url, token="dummy")
    wait_until(lambda: check_budget().known)
    assert "differs from the console's by -600 s" in caplog.text


def test_a_manual_event_counts_and_is_never_refused(console, journal):
    configure_budgets(enforce=True, url=console.url, token="dummy")
    wait_until(lambda: not check_budget("acme"))
    with tokenbook.testing.capture():
        tokenbook.record("pinecone", cost_usd="2.5", tenant="acme")
    wait_until(lambda: any(claim["used_nanousd"] == 2.5 * USD for claim in console.requests[-1]["claims"]))


@pytest.mark.parametrize(
    ("fields", "expected_usd"),
    [
        ({"model": "priced", "billed_output_tokens": 1000}, 0.001),
        ({"model": "priced", "usage_state": "missing", "estimated_output_tokens": 3000}, 0.003),
        ({"model": "priced", "usage_state": "missing", "error_type": "ReadTimeout"}, 0.25),
        ({"model": "priced", "usage_state": "missing", "http_status": 429}, 0),
        ({"model": "private", "billed_output_tokens": 1000}, 0.25),
    ],
)
def test_estimates_and_unpriced_calls_count_as_unconfirmed_spend(fields, expected_usd):
    enforcer = ManualEnforcer()
    reservation = enforcer.admit_call({"tenant": "first"})
    for _ in range(2):
        reservation.record_events([{"provider": "openai", **fields}])
    enforcer.run_exchange()
    enforcer.elapsed_seconds = 10
    assert [claim["used_nanousd"] for claim in enforcer.run_exchange()["claims"]] == [expected_usd * USD]


def test_only_a_scope_in_the_filter_waits_for_its_first_grant():
    enforcer = ManualEnforcer()
    with pytest.raises(BudgetPending):
        enforcer.admit_call({"tenant": "acme"})
    enforcer.admit_call({"tenant": "new"}).record_events([{"provider": "openai", "billed_output_tokens": 1}])
    with pytest.raises(BudgetPending):
        enforcer.admit_call({"tenant": "new"})


def test_a_spent_budget_stops_refusing_when_its_period_ends_without_the_console():
    enforcer = ManualEnforcer()
    enforcer.get_status({"tenant": "acme"})
    enforcer.run_exchange()
    for _ in range(2):
        enforcer.fail_exchange()
    enforcer.elapsed_seconds = 3599
    assert not enforcer.get_status({"tenant": "acme"})
    enforcer.elapsed_seconds = 3601
    assert enforcer.get_status({"tenant": "acme"})
    assert enforcer.admit_call({"tenant": "acme"})


def test_a_refusal_wakes_the_poller_once_the_status_is_due():
    enforcer = ManualEnforcer()
    enforcer.get_status({"tenant": "acme"})
    enforcer.run_exchange()
    enforcer.elapsed_seconds = 20
    with pytest.raises(BudgetExceeded):
        enforcer.admit_call({"tenant": "acme"})
    assert enforcer.wakeup_times[-1] == 20


def test_a_scope_without_a_budget_does_not_keep_claiming_acknowledged_spend():
    """The console would count the total as outstanding when the scope gets a budget."""
    enforcer = ManualEnforcer()
    for _ in range(5):
        enforcer.elapsed_seconds += 10
        enforcer.run_exchange(has_budgets=False)
        enforcer.admit_call({"tenant": "first"}).record_events([{"model": "priced", "billed_output_tokens": 10**6}])
        enforcer.run_exchange(has_budgets=False)
    enforcer.elapsed_seconds += 10
    assert [claim["used_nanousd"] for claim in enforcer.run_exchange()["claims"]] == [USD]


def test_without_the_console_each_unanswered_scope_has_a_limited_number_of_calls():
    enforcer = ManualEnforcer()
    for _ in range(2):
        enforcer.fail_exchange()
    for tenant in ("acme", "globex"):
        for _ in range(1000):
            enforcer.admit_call({"tenant": tenant})
        with pytest.raises(BudgetExceeded, match="console") as refusal:
            enforcer.admit_call({"tenant": tenant})
        assert (refusal.value.reason, refusal.value.status[:2]) == ("unreachable", (False, False))
    assert enforcer.admit_call({"tenant": "first"})
    enforcer.run_exchange()
    assert enforcer.admit_call({"tenant": "globex"})


@pytest.mark.parametrize("call_count", [0, 2])
def test_a_process_without_any_answer_is_refused_after_max_unchecked_calls(console, monkeypatch, call_count):
    console.status = 503
    monkeypatch.setenv("TOKENBOOK_MAX_UNCHECKED_CALLS", str(call_count))
    configure_budgets(enforce=True, url=console.url, token="dummy")
    for index in range(call_count):
        assert admit_with_waits(tenant=f"tenant-{index}")
    with pytest.raises(BudgetExceeded, match="max_unchecked_calls allows no further call"):
        admit_with_waits(tenant="42")
    console.status = 200
    wait_until(lambda: check_budget().known)
    assert admit_with_waits(tenant="42")


@pytest.mark.parametrize("value", [-1, 1.5, True, "many"])
def test_an_invalid_max_unchecked_calls_is_rejected(value):
    with pytest.raises(ValueError, match="max_unchecked_calls"):
        configure_budgets(max_unchecked_calls=value)


def test_the_cache_and_the_request_are_bounded(monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASES", 600)
    enforcer = ManualEnforcer()
    for index in range(2000):
        enforcer.admit_call({"tenant": f"tenant-{index}"}).record_events([])
    assert len(enforcer.table.cached) == len(enforcer.table.active) == 600
    assert [len(enforcer.run_exchange()["claims"]) for _ in range(3)] == [500, 100, 0]


def test_a_dropped_reservation_does_not_keep_the_grant():
    enforcer = ManualEnforcer()
    reservation = enforcer.admit_call({"tenant": "first"})
    enforcer.elapsed_seconds = 100
    enforcer.run_exchange()
    assert enforcer.has_open_claims()
    del reservation
    gc.collect()
    enforcer.elapsed_seconds = 200
    enforcer.run_exchange()
    assert not enforcer.has_open_claims()


def test_invalid_settings_raise_at_configuration_and_never_in_a_call(monkeypatch):
    with pytest.raises(ValueError, match="TOKENBOOK_URL"):
        configure_budgets(enforce=True)
    monkeypatch.setenv("TOKENBOOK_ENFORCE_BUDGETS", "maybe")
    with pytest.raises(ValueError, match="true or false"):
        configure_budgets()
    assert admit_call({"tenant": "acme"}) is None
    assert not check_budget("acme").known


FORK_SCRIPT = """
from tokenbook.tap.budget_waits import call_with_waits, reserve_budget
reservation = call_with_waits(lambda: reserve_budget({"tenant": "42"}))
if os.fork() == 0:
    print("status", tokenbook.check_budget("42").remaining_usd)
    try:
        reserve_budget({"tenant": "42"})
    except tokenbook.budgets.BudgetPending:
        print("pending")
    call_with_waits(lambda: reserve_budget({"tenant": "42"}))
    sys.exit()
os.wait()
"""


def test_a_forked_child_inherits_the_status_but_not_the_grant(console, processes):
    variables = {"TOKENBOOK_URL": console.url, "TOKENBOOK_TOKEN": "dummy", "TOKENBOOK_ENFORCE_BUDGETS": "true"}
    result = processes.run_script(FORK_SCRIPT, **variables)
    assert result.stdout == "status 6\npending\n"
    final_claims = [claim for request in console.requests if request["is_final"] for claim in request["claims"]]
    assert len({claim["lease_id"] for claim in final_claims}) == 2
    assert {claim["held_nanousd"] for claim in final_claims} == {0}
