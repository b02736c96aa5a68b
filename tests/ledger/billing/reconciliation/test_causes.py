import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import (
    ANTHROPIC_COST_HEADER,
    ANTHROPIC_TOKENS_HEADER,
    OPENAI_COST_HEADER,
    build_csv,
    build_openai_row,
    build_sheet,
    build_usage_for_cost,
    get_cause_amounts,
    make_call,
    make_timestamp,
    run_reconciliation,
)
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.billing.bills.lines import TOKEN_CLASSES
from tokenbook_ledger.storage import retention

# Dollars per million input and output tokens. The bill is computed only from these.
LIST_PRICES = {
    "gpt-4o": ("2.5", "10"),
    "gpt-4.1": ("2", "8"),
    "gpt-4.1-mini": ("0.4", "1.6"),
    "text-embedding-3-small": ("0.02", "0"),
}


class SimulatedMonth:
    def __init__(self, rates):
        self.rates, self.events, self.tokens, self.expected_causes = rates, [], Counter(), Counter()

    def add_call(self, day, model, tokens, cause=None, key="app"):
        for index, token_class in enumerate(("input", "output")):
            rate = self.rates[model][index]
            metered_rate = 0 if cause else Decimal(LIST_PRICES[model][index])
            self.tokens[day, model, token_class, key, rate] += tokens[index]
            self.expected_causes[cause or "wrong_rate", model] += tokens[index] * (Decimal(rate) - metered_rate) / 10**6
        if cause == "missing_usage":
            usage = {"status": "cancelled", "usage_state": "missing"}
        else:
            usage = {"billed_input_tokens": tokens[0], "billed_output_tokens": tokens[1]}
        if cause != "unmetered":
            self.events.append(make_usage_event(ts=make_timestamp(day), model=model, **usage))

    def build_bill(self, with_tokens):
        rows = [
            build_openai_row(
                day, f"{model}, {token_class}", count * Decimal(rate) / 10**6, count if with_tokens else "", key
            )
            for (day, model, token_class, key, rate), count in self.tokens.items()
            if count
        ]
        return build_csv(OPENAI_COST_HEADER, rows)


def simulate_month(has_gaps):
    rng = random.Random(6)
    month = SimulatedMonth(LIST_PRICES | {"gpt-4.1": ("2", "10")} if has_gaps else LIST_PRICES)
    for day in range(1, 32):
        for model in ("gpt-4o", "gpt-4.1"):
            for _ in range(rng.randint(20, 40)):
                month.add_call(day, model, (rng.randint(2000, 6000), rng.randint(200, 800)))
            if rng.random() < 0.5:
                month.add_call(day, model, (rng.randint(2000, 6000), 100), "missing_usage" if has_gaps else None)
        month.add_call(
            day, "gpt-4.1-mini", (rng.randint(380_000, 420_000), 28_000), "unmetered" if has_gaps else None, "judge"
        )
        if day % 7 == 0:
            month.add_call(day, "text-embedding-3-small", (99_000_000, 0), "unmetered" if has_gaps else None, "indexer")
    return month


@pytest.mark.parametrize("with_tokens", [True, False])
def test_each_cause_is_reported_within_one_percent(db, with_tokens):
    month = simulate_month(has_gaps=True)
    store_usage_events(db, month.events)
    report = run_reconciliation(db, month.build_bill(with_tokens))
    assert report.coverage == pytest.approx(0.62, abs=0.005)
    assert get_cause_amounts(report) == pytest.approx(dict(+month.expected_causes), rel=Decimal("0.01"))
    assert not report.within_tolerance
    findings = {(cause.cause, cause.model): cause for cause in report.causes}
    assert {"never_seen", "embeddings", "key"} <= set(findings["unmetered", "text-embedding-3-small"].leads)
    assert "$10 per million output tokens, where the ledger uses $8" in findings["wrong_rate", "gpt-4.1"].detail


def test_gap_is_zero_when_all_calls_are_metered(db):
    month = simulate_month(has_gaps=False)
    store_usage_events(db, month.events)
    report = run_reconciliation(db, month.build_bill(True))
    assert (report.gap_usd, report.coverage, report.causes, report.within_tolerance) == (0, 1, [], True)


@pytest.mark.parametrize("rows", [[(1, 15), (2, 5)], [(1, 10), (2, 5), (2, 5, "gpt-4.1")]])
def test_opposite_gaps_do_not_cancel(db, rows):
    store_usage_events(db, [make_call(day, usd=10) for day in (1, 2)])
    report = run_reconciliation(db, build_sheet(*rows))
    assert (report.gap_usd, report.within_tolerance) == (0, False)


def test_calls_that_cross_midnight_are_timing(db):
    boundary_events = [
        make_usage_event(ts=make_timestamp(28, 23, 59, month=2), **build_usage_for_cost(3)),
        make_usage_event(ts=make_timestamp(1, 23, 59), **build_usage_for_cost(4)),
        make_usage_event(ts=make_timestamp(2, 23, 59), **build_usage_for_cost(1)),
    ]
    store_usage_events(db, [*boundary_events, *(make_call(day, usd=10) for day in (1, 2))])
    assert get_cause_amounts(run_reconciliation(db, build_sheet((1, 13), (2, 14)))) == {("timing", "gpt-4o"): 2}


def test_shift_between_two_days_of_the_period_is_within_tolerance(db):
    store_usage_events(db, [make_usage_event(ts=make_timestamp(1, 23, 59), **build_usage_for_cost(4))])
    assert run_reconciliation(db, build_sheet((1, 0), (2, 4))).within_tolerance


def test_unpriced_calls_are_valued_at_the_billed_rate(db):
    store_usage_events(
        db, [make_usage_event(ts=make_timestamp(1), model="secret-1", billed_input_tokens=600, billed_output_tokens=0)]
    )
    report = run_reconciliation(db, build_csv(OPENAI_COST_HEADER, [build_openai_row(1, "secret-1, input", 10, 1000)]))
    assert get_cause_amounts(report) == {("unpriced", "secret-1"): 6, ("unmetered", "secret-1"): 4}


def test_unmetered_batch_is_not_a_wrong_rate(db):
    store_usage_events(db, [make_call(1, usd=10)])
    rows = [
        build_openai_row(1, "gpt-4o, output", 10, 10**6),
        build_openai_row(1, "batch api | gpt-4o, output", 5, 10**6),
    ]
    assert get_cause_amounts(run_reconciliation(db, build_csv(OPENAI_COST_HEADER, rows))) == {
        ("unmetered", "gpt-4o"): 5
    }


def test_gap_correlated_with_retries_has_the_retries_lead(db):
    retries = dict(enumerate([1, 4, 0, 2, 5], 1))
    store_usage_events(
        db, [make_call(day, usd=1, attempt=1 + (index < count)) for day, count in retries.items() for index in range(6)]
    )
    [cause] = run_reconciliation(db, build_sheet(*((day, 6 + count) for day, count in retries.items()))).causes
    assert (cause.usd, cause.leads) == (12, ["retries"])


def make_claude_event(ts, **fields):
    return make_usage_event(ts=ts, provider="anthropic", model="claude-haiku-4-5-20251001", **fields)


def test_token_exports_compare_tokens_and_find_the_hours(db):
    store_usage_events(db, [make_claude_event(make_timestamp(1, 10), billed_cache_read_tokens=400)])
    rows = [
        ["2026-03-01 10:00", "claude-haiku-4-5", 600, 400, 100],
        ["2026-03-01 03:00", "claude-haiku-4-5", 900, 0, 200],
    ]
    report = run_reconciliation(db, build_csv(ANTHROPIC_TOKENS_HEADER, rows))
    assert (report.invoiced_usd, report.gap_tokens, report.coverage) == (None, 1100, 0.5)
    assert "03:00" in report.causes[0].detail
    assert not report.within_tolerance


def test_wrong_rate_requires_both_cost_and_token_exports(db):
    store_usage_events(
        db,
        [
            make_claude_event(
                make_timestamp(1), billed_input_tokens=0, billed_output_tokens=10**6, billed_units={"web_searches": 7.0}
            )
        ],
    )
    rows = [
        ["Claude Haiku 4.5", "Default", "k", "message", "output", "6.00", "token"],
        ["--", "Default", "k", "--", "--", "0.07", "web_search"],
    ]
    cost = build_csv(ANTHROPIC_COST_HEADER, [["2026-03-01", *row] for row in rows])
    tokens = build_csv(ANTHROPIC_TOKENS_HEADER, [["2026-03-01", "claude-haiku-4-5", 0, 0, 10**6]])
    assert get_cause_amounts(run_reconciliation(db, cost)) == {("unexplained", "claude-haiku-4-5-20251001"): 1}
    assert get_cause_amounts(run_reconciliation(db, cost, tokens)) == {("wrong_rate", "claude-haiku-4-5-20251001"): 1}


def test_rounding_error_is_within_tolerance(db):
    store_usage_events(db, [make_claude_event(make_timestamp(1), billed_input_tokens=14_000, billed_output_tokens=0)])
    report = run_reconciliation(
        db,
        build_csv(
            ANTHROPIC_COST_HEADER, [["2026-03-01", "Claude Haiku 4.5", "", "", "", "input_no_cache", "0.01", "token"]]
        ),
    )
    assert (get_cause_amounts(report), report.within_tolerance) == ({("rounding", ""): Decimal("-0.004")}, True)


def test_provisional_bill_may_be_lower_than_the_ledger_but_not_higher(db):
    now = datetime.now(UTC)
    store_usage_events(db, [make_usage_event(ts=now, **build_usage_for_cost(10))])
    lower, higher = (
        run_reconciliation(db, f"date,provider,model,cost\n{now:%F},openai,gpt-4o,{cost}") for cost in (4, 14)
    )
    assert (lower.provisional_days, get_cause_amounts(lower)) == ([now.date()], {("provisional", "gpt-4o"): -6})
    assert (lower.within_tolerance, higher.within_tolerance) == (True, False)


def test_an_ungrouped_export_compares_day_totals(db):
    store_usage_events(
        db,
        [
            make_call(1, usd=10),
            make_usage_event(ts=make_timestamp(1), model="gpt-4.1", billed_input_tokens=10**6, billed_output_tokens=0),
        ],
    )
    report = run_reconciliation(db, build_csv(OPENAI_COST_HEADER, [build_openai_row(1, "", 12)]))
    assert (report.causes, report.within_tolerance) == ([], True)


def test_completions_export_excludes_embedding_calls(db):
    store_usage_events(
        db,
        [
            make_usage_event(ts=make_timestamp(1)),
            make_usage_event(ts=make_timestamp(1), model="text-embedding-3-small"),
        ],
    )
    usage = "start_time_iso,num_model_requests,model,input_tokens,output_tokens\n2026-03-01T00:00:00,1,gpt-4o,1000,100"
    assert run_reconciliation(db, usage).gap_tokens == 0


def test_unmetered_key_is_separated_from_missing_usage_and_wrong_rate(db):
    month, rng = SimulatedMonth(LIST_PRICES | {"gpt-4.1": ("2", "10")}), random.Random(1)
    for day in range(1, 11):
        for _ in range(rng.randint(10, 20)):
            month.add_call(day, "gpt-4.1", (4000, 500))
        month.add_call(day, "gpt-4.1", (rng.randint(30_000, 50_000), 900), "unmetered", "judge")
        if day % 2:
            month.add_call(day, "gpt-4.1", (4000, 100), "missing_usage")
    store_usage_events(db, month.events)
    assert get_cause_amounts(run_reconciliation(db, month.build_bill(True))) == pytest.approx(
        dict(+month.expected_causes), rel=Decimal("0.01")
    )


def test_tiers_and_cache_lifetimes_agree_class_by_class(db):
    counts = {
        "billed_input_tokens": 6 * 10**6,
        "billed_cache_read_tokens": 10**6,
        "billed_cache_write_tokens": 3 * 10**6,
    }
    units = {"cache_write_1h_tokens": 2e6}
    tiers = {"standard": 1, "batch": Decimal("0.5")}
    store_usage_events(
        db,
        [
            make_claude_event(
                make_timestamp(1, month=12), service_tier=tier, billed_output_tokens=10**6, billed_units=units, **counts
            )
            for tier in tiers
        ],
    )
    costs = {
        "input_no_cache": "2",
        "input_cache_read": "0.1",
        "input_cache_write_5m": "1.25",
        "input_cache_write_1h": "4",
        "output": "5",
    }
    rows = [
        ["2026-12-01", "Claude Haiku 4.5", "", "", tier, token_class, Decimal(cost) * share, "token"]
        for tier, share in tiers.items()
        for token_class, cost in costs.items()
    ]
    report = run_reconciliation(db, build_csv(ANTHROPIC_COST_HEADER, rows))
    assert {row.token_class: row.gap_usd for row in report.rows} == dict.fromkeys(TOKEN_CLASSES, 0)


def test_hours_whose_events_have_expired_are_still_compared(db, monkeypatch):
    store_usage_events(db, [make_call(day, usd=10) for day in (1, 2)])
    monkeypatch.setattr(retention, "load_retention_cutoff", lambda db: make_timestamp(2, 0))
    report = run_reconciliation(
        db, build_csv(OPENAI_COST_HEADER, [build_openai_row(day, "gpt-4o, output", 10, 10**6) for day in (1, 2)])
    )
    assert (report.metered_usd, report.causes) == (20, [])


def test_timing_does_not_mask_a_wrong_rate(db):
    store_usage_events(
        db,
        [
            make_usage_event(ts=make_timestamp(1, 23, 59) + timedelta(days=index), **build_usage_for_cost(10))
            for index in (-1, 0, 1)
        ],
    )
    report = run_reconciliation(
        db, build_csv(OPENAI_COST_HEADER, [build_openai_row(day, "gpt-4o, output", 12, 10**6) for day in (1, 2)])
    )
    assert (get_cause_amounts(report), report.within_tolerance) == ({("wrong_rate", "gpt-4o"): 4}, False)


def test_wrong_rate_and_unmetered_usage_in_one_line_do_not_cancel(db):
    store_usage_events(db, [make_call(1, usd=10)])
    report = run_reconciliation(
        db, build_csv(OPENAI_COST_HEADER, [build_openai_row(1, "gpt-4o, output", 10, 2 * 10**6)])
    )
    assert get_cause_amounts(report) == {("wrong_rate", "gpt-4o"): -5, ("unmetered", "gpt-4o"): 5}
    assert (report.gap_usd, report.within_tolerance) == (0, False)


def test_a_batch_at_the_standard_price_is_a_wrong_rate(db):
    store_usage_events(db, [make_call(1, usd=10, provider="azure", service_tier="batch")])
    [cause] = run_reconciliation(db, build_sheet((1, 5)).replace("openai", "azure")).causes
    assert (cause.cause, cause.usd, cause.fallbacks) == ("wrong_rate", -5, ["tier_fallback"])
    assert 'tier = "batch"' in cause.next_step


def test_price_flag_of_a_small_call_is_not_reported_for_a_large_gap(db):
    store_usage_events(db, [make_call(1, usd=10), make_call(1, usd="0.1", service_tier="scale")])
    [cause] = run_reconciliation(
        db, build_csv(OPENAI_COST_HEADER, [build_openai_row(1, "gpt-4o, output", 15, 1_010_000)])
    ).causes
    assert (cause.cause, cause.fallbacks) == ("wrong_rate", [])
