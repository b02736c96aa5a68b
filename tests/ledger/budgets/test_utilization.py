import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import product

import pytest

from tests.ledger.alerts.harness import make_cost_event
from tests.ledger.budgets.builders import load_budgets, make_budget, store_budgets
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.budgets import sums
from tokenbook_ledger.budgets.utilization import CallScope, query_call_budgets, query_spending, to_states
from tokenbook_ledger.periods import get_period_bounds

NOW = DEFAULT_TIMESTAMP


@pytest.mark.parametrize(
    ("period", "billing_day", "today", "expected_start", "expected_end"),
    [
        ("week", 1, "2027-01-03", "2026-12-28", "2027-01-04"),
        ("week", 1, "2027-01-04", "2027-01-04", "2027-01-11"),
        ("month", 15, "2027-01-14", "2026-12-15", "2027-01-15"),
        ("month", 15, "2026-12-15", "2026-12-15", "2027-01-15"),
        ("month", 31, "2027-02-27", "2027-01-31", "2027-02-28"),
        ("month", 31, "2027-03-30", "2027-02-28", "2027-03-31"),
        ("month", 30, "2028-02-29", "2028-02-29", "2028-03-30"),
    ],
)
def test_period_bounds(period, billing_day, today, expected_start, expected_end):
    bounds = get_period_bounds(period, datetime.fromisoformat(f"{today}T23:59Z"), billing_day)
    assert bounds == tuple(datetime.fromisoformat(day).replace(tzinfo=UTC) for day in (expected_start, expected_end))


def find_applicable_budgets(budgets, call):
    """A reference implementation of precedence. Yield each budget with the call's values of its keys."""
    applicable = {}
    for budget in sorted(budgets, key=lambda item: (item.tenant == "*", item.user_id == "*", item.feature == "*")):
        scope = {key: getattr(call, key) for key in budget.scope}
        if all(value and budget.scope[key] in ("*", value) for key, value in scope.items()):
            applicable.setdefault((budget.period, *scope), (budget, CallScope(**scope)))
    return applicable.values()


def test_random_budgets_match_a_reference_implementation(db, monkeypatch):
    generator = random.Random(1)
    values = {"tenant": ("acme", "o'neil\\"), "feature": ("chat", "search"), "user_id": ("ann", "bob")}
    choices = list(product(("day", "week", "month"), *((None, "*", *names) for names in values.values())))
    budgets = [
        make_budget(
            f"b{index}",
            generator.randint(1, 99),
            period,
            billing_day=generator.choice((1, 9, 11, 31)) if period == "month" else 1,
            **dict(zip(values, scope, strict=True)),
        )
        for index, (period, *scope) in enumerate(generator.sample(choices, 110))
    ]
    calls = [CallScope(*scope) for scope in product(*((None, *names) for names in values.values()))]
    events = [
        make_cost_event(generator.randint(1, 9), NOW - timedelta(days=days), **generator.choice(calls)._asdict())
        for days in (*range(35), *[0, 1] * 15)
    ]
    store_usage_events(db, events)
    store_budgets(db, *budgets[:60])
    budget_set = load_budgets(db, *budgets[60:])
    expected = Counter()
    for event in events:
        for budget, scope in find_applicable_budgets(budgets, event):
            if event.ts >= get_period_bounds(budget.period, NOW, budget.billing_day)[0]:
                expected[budget.name, *scope] += event.reported_cost_usd

    def summarize_states(states):
        return {(state.name, state.tenant, state.feature, state.user_id): state.spent_usd for state in states}

    calls.append(CallScope("new", "new", "new"))
    for call, states in zip(calls, query_call_budgets(db, budget_set, calls, NOW), strict=True):
        keys = [(budget.name, *scope) for budget, scope in find_applicable_budgets(budgets, call)]
        assert summarize_states(states) == {key: expected[key] for key in keys}
    monkeypatch.setattr(sums, "MAX_ROWS_PER_QUERY", 15)
    assert summarize_states(to_states(query_spending(db, budget_set, NOW))) == expected


def test_estimates_and_unpriced_calls_count_by_default(db):
    cancelled = {"tenant": "acme", "usage_state": "missing", "status": "cancelled"}
    store_usage_events(
        db,
        [
            make_cost_event(2, NOW, tenant="acme"),
            make_usage_event(**cancelled, estimated_output_tokens=100_000),
            make_usage_event(**cancelled),
            make_usage_event(**cancelled, provider="private", model="own", estimated_output_tokens=5),
            make_usage_event(tenant="acme", provider="private", model="own"),
            make_usage_event(tenant="acme", usage_state="missing", status="error", http_status=429),
        ],
    )
    budgets = load_budgets(
        db,
        make_budget("billed", tenant="*", count_estimates=False),
        make_budget("default", period="week", tenant="*"),
        make_budget("zero", period="month", tenant="*", unpriced_call_usd=0),
    )
    ((billed, default, zero),) = query_call_budgets(db, budgets, [CallScope("acme")], NOW)
    assert (default.billed_cost_usd, default.unpriced_calls, default.unestimated_calls) == (2, 1, 2)
    assert default.estimated_cost_usd > 0
    assert default.spent_usd == 2 + default.estimated_cost_usd + Decimal("0.03")
    assert (billed.spent_usd, zero.spent_usd) == (2, 2 + default.estimated_cost_usd)
    assert (billed.spent_is_partial, default.spent_is_partial) == (True, True)
    assert query_spending(db, budgets, NOW, min_used=0.201)["name"].sort().to_list() == ["default", "zero"]
