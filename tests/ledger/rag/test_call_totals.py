from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.periods import HOUR, Period
from tokenbook_ledger.rag.answers import query_answer_costs
from tokenbook_ledger.rag.call_totals import SelectableCalls, find_selectable_calls
from tokenbook_ledger.reporting.usage import UsageQuery


def test_calls_are_selectable_only_if_they_add_up_to_the_figure(db):
    query = UsageQuery(period=Period(end=DEFAULT_TIMESTAMP + HOUR / 2))

    def find_calls(*events):
        store_usage_events(db, events)
        return find_selectable_calls(db, query, query_answer_costs(db, query))

    unpriced = [make_usage_event(trace_id=name, workflow=name, model="in-house") for name in ("short", "long")]
    assert find_calls(*unpriced, make_usage_event()) == SelectableCalls(frozenset({"short", "long"}), True)
    after_the_period = make_usage_event(trace_id="long", workflow="long", model="in-house", ts=query.period.end)
    assert find_calls(after_the_period, make_usage_event(index_version="v1")) == SelectableCalls(frozenset({"short"}))
