"""A full dimension admits values by recent spend. The cap, the totals and the older seals stay intact."""

from datetime import timedelta

import pytest

from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, query_ledger_totals, store_usage_events
from tokenbook_ledger.periods import DAY
from tokenbook_ledger.reporting.metric_series import EVICTED_LABEL
from tokenbook_ledger.reporting.totals import TotalsCache
from tokenbook_ledger.storage.label_admission import RecentUsage, admit_labels, choose_labels
from tokenbook_ledger.storage.metric_labels import DIMENSIONS, VALUES_PER_DIMENSION, load_overflow_dimensions
from tokenbook_ledger.storage.metric_pairs import MAX_MODEL_PAIRS
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.seal import find_cold_periods, seal_periods
from tokenbook_ledger.storage.sealer import Sealer

LATER = DEFAULT_TIMESTAMP + 200 * DAY


def seal_metrics(db):
    for rollup in ROLLUPS:
        if rollup.name in ("metric_minutes", "metrics"):
            seal_periods(db, find_cold_periods(db, rollup, 0), [rollup])


def read_calls(cache, breakdown):
    rows = cache.read_totals()[breakdown]
    return {row[:-1]: row[-1] for row in rows.select(*rows.columns[: rows.columns.index("calls") + 1]).rows()}


@pytest.mark.parametrize(
    ("shares", "urgent_only", "expected"),
    [
        pytest.param({"new": 0.5}, True, ["new", "a"], id="the last idle value is evicted"),
        pytest.param({"new": 0.5, "b": 0.1}, True, ["new", "b"], id="an idle value is evicted first"),
        pytest.param({"new": 0.4, "a": 0.3, "b": 0.3}, True, ["a", "b"], id="a similar share evicts nothing"),
        pytest.param({"new": 0.001}, True, ["a", "b"], id="a small share waits"),
        pytest.param({"new": 0.001}, False, ["new", "a"], id="a small share replaces an idle value"),
        pytest.param({"x": 0.2, "y": 0.3, "z": 0.5}, True, ["z", "y"], id="the capacity holds"),
    ],
)
def test_values_are_chosen_by_share(shares, urgent_only, expected):
    usage = {label: RecentUsage(share, share >= 0.01) for label, share in shares.items()}
    assert choose_labels(["a", "b"], usage, 2, urgent_only=urgent_only) == expected


@pytest.mark.slow
def test_a_new_model_is_named_and_no_older_seal_or_series_changes_by_its_history(db):
    old_labels = [{"provider": f"p{index // 100}", "model": f"m{index % 100}"} for index in range(MAX_MODEL_PAIRS)]
    store_usage_events(db, [make_usage_event(**labels, feature=labels["model"]) for labels in old_labels])
    new_events = [make_usage_event(ts=LATER, model="unpriced", feature="new") for _ in range(20)]
    store_usage_events(db, [*new_events, make_usage_event(ts=LATER), make_usage_event(model="unpriced")])
    seal_metrics(db)
    old_seal_sql = "SELECT latest FROM metrics_seals ORDER BY hour LIMIT 1"
    old_seal, cache = db.query_value(old_seal_sql), TotalsCache(db)
    calls_before = read_calls(cache, "model")

    Sealer(db).seal_due_periods(LATER + timedelta(minutes=2))

    rows = db.query_rows("SELECT model, feature, calls FROM usage_metrics WHERE toMonth(hour) > 3 ORDER BY calls")
    assert [tuple(row.values()) for row in rows] == [
        ("gpt-4o", "", 1),
        ("unpriced", "new", 20),
    ]
    assert db.query_value(old_seal_sql) == old_seal
    assert db.query_value("SELECT max(length(labels)) FROM metric_label_sets WHERE dimension != 'pair'") == (
        VALUES_PER_DIMENSION
    )
    assert db.query_value("SELECT count() FROM (SELECT * FROM usage_metrics EXCEPT SELECT * FROM metrics_live)") == 0
    calls = read_calls(cache, "model")
    assert calls == read_calls(TotalsCache(db), "model")
    assert {pair: count for pair, count in calls.items() if count != calls_before.get(pair)} == {
        ("openai", "unpriced"): 20,
        ("openai", "gpt-4o"): 1,
        ("other", "other"): 1,
        (EVICTED_LABEL, EVICTED_LABEL): 2,
    }
    assert len(calls) == MAX_MODEL_PAIRS + 2
    feature_calls = read_calls(cache, "feature")
    assert (len(feature_calls), feature_calls["new",]) == (VALUES_PER_DIMENSION + 2, 20)
    assert sum(calls.values()) == sum(feature_calls.values()) == query_ledger_totals(db)[0]


def test_a_real_value_named_other_is_no_overflow_and_nothing_is_replaced_before_a_dimension_is_full(db):
    store_usage_events(db, [make_usage_event(feature="other")])
    admit_labels(db, DEFAULT_TIMESTAMP)
    assert db.query_value("SELECT count() FROM metric_label_sets") == 0
    assert load_overflow_dimensions(db) == set(DIMENSIONS) - {"feature"}
    store_usage_events(db, [make_usage_event(feature=f"f{index}") for index in range(VALUES_PER_DIMENSION)])
    assert load_overflow_dimensions(db) == set(DIMENSIONS)
