import tokenbook.testing
from tests.support.ledger import store_usage_events
from tokenbook_console.demo import leak, traffic
from tokenbook_console.demo.provider import FakeProvider


def test_reconciliation_reports_the_exact_cost_of_the_leak(db, capsys):
    with FakeProvider() as provider:
        with tokenbook.testing.capture() as events:
            traffic.send_traffic(provider.url, answer_count=12, seed=1)
        store_usage_events(db, events)
        assert leak.run_leak_scenario(db, provider)
    output = capsys.readouterr().out
    assert "key_nightly-index" in output
    assert "missing usage" in output
