from datetime import UTC, datetime, timedelta

from tests.ledger.alerts.harness import make_cost_event
from tests.ledger.budgets.builders import load_budgets, make_budget, store_budgets
from tests.support.ledger import make_usage_event, seal_rollups, store_usage_events
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.budgets.reports import BudgetFilter, query_budget_report
from tokenbook_ledger.budgets.utilization import CallScope, query_call_budgets
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.rule_sets import save_rules
from tokenbook_ledger.storage.sealer import Sealer
from tokenbook_ledger.storage.user_budgets import UserBudgetMonitor
from tokenbook_schemas.rules import RuleSet


def seal_by_prefix(db, *prefixes):
    seal_rollups(db, *(rollup.name for rollup in ROLLUPS if rollup.name.startswith(prefixes)))


def test_spend_is_exact_after_sealing_a_replay_and_a_late_event(db):
    ts = datetime.now(UTC).replace(minute=30) - timedelta(days=2)
    call = CallScope("acme", None, "ann")
    cancelled = make_usage_event(ts=ts, status="cancelled", usage_state="missing", **call._asdict())
    events = [make_cost_event(2, ts, **call._asdict()), make_cost_event(8, ts, tenant="b", user_id="ann"), cancelled]
    budgets = load_budgets(
        db,
        make_budget("tenants", tenant="*", unpriced_call_usd=1),
        make_budget("users", tenant="*", user_id="*", unpriced_call_usd=1),
    )

    def query_spend():
        return [state.spent_usd for state in query_call_budgets(db, budgets, [call], ts)[0]]

    store_usage_events(db, events)
    seal_by_prefix(db, "scope_minutes", "user_minutes")
    store_usage_events(db, [make_cost_event(1, ts + timedelta(minutes=1), **call._asdict())])
    assert query_spend() == [4, 4]
    for grain in ("hours", "days"):
        seal_by_prefix(db, f"scope_{grain}", f"user_{grain}")
        assert query_spend() == [4, 4]
    store_usage_events(db, [*events, make_cost_event(3, ts, **call._asdict())])
    assert query_spend() == [7, 7]


def test_upgrade_keeps_the_spend_of_hours_whose_raw_rows_have_expired(db):
    ts = datetime.now(UTC).replace(hour=5, minute=0, second=0, microsecond=0) - timedelta(days=2)
    budgets = load_budgets(db, make_budget("tenants", tenant="*"))

    def query_spend():
        return query_call_budgets(db, budgets, [CallScope("acme")], ts)[0][0].spent_usd

    store_usage_events(db, [make_cost_event(2, ts, tenant="acme")])
    seal_by_prefix(db, "hourly", "metrics")
    db.execute("TRUNCATE TABLE usage_raw")
    db.insert_rows("retention_floors", [{"kept_from": ts + timedelta(hours=1)}])
    prepare_ledger(db)
    assert query_spend() == 2
    store_usage_events(db, [make_cost_event(1, ts + timedelta(hours=1), tenant="acme")])
    assert query_spend() == 3
    seal_by_prefix(db, "scope_")
    assert query_spend() == 3


def test_user_spend_before_the_retention_cutoff_is_partial(db):
    now = datetime.now(UTC)
    store_usage_events(db, [make_cost_event(2, now, tenant="acme", user_id="ann")])
    db.insert_rows("retention_floors", [{"kept_from": now + timedelta(days=2)}])
    budgets = load_budgets(db, make_budget("tenant", tenant="acme"), make_budget("user", user_id="ann"))
    states = query_call_budgets(db, budgets, [CallScope("acme", None, "ann")], now)[0]
    assert [(state.name, state.spent_is_partial) for state in states] == [("tenant", False), ("user", True)]
    assert "expires with the raw events" in query_budget_report(db, budgets, BudgetFilter(), 10).partial_reasons[-1]


def test_monitor_finds_user_budgets_in_the_file_and_in_the_store(db):
    monitor = UserBudgetMonitor(db)
    save_rules(db, RuleSet(budget=[make_budget("users", user_id="*")]))
    assert monitor.has_user_budgets()
    save_rules(db, RuleSet(budget=[make_budget("tenants", tenant="*")]))
    assert not monitor.has_user_budgets()
    store_budgets(db, make_budget("ann", user_id="ann"))
    assert monitor.has_user_budgets()


def test_user_minutes_are_sealed_only_with_a_user_budget(db):
    now, sealer = datetime.now(UTC), Sealer(db)
    store_usage_events(db, [make_cost_event(1, now - timedelta(minutes=3), tenant="acme", user_id="ann")])
    count_sql = "SELECT count() FROM user_minutes_seals"
    sealer.seal_due_periods(now)
    assert db.query_value(count_sql) == 0
    store_budgets(db, make_budget("users", user_id="*"))
    sealer.seal_due_periods(now + timedelta(seconds=40))
    assert db.query_value(count_sql) == 1
