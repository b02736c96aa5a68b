import csv
import io
from datetime import timedelta

from tests.ledger.alerts.harness import EvaluatorHarness, build_rule_toml, summarize_changes
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage

LABELS = {"agent": "reader", "tool": "search", "session_id": "chat-1", "call_path": "triage/tool:search/reader"}


def test_tags_are_labels_in_sql_reports_exports_and_rules(db, cli, tmp_path):
    timestamp = DEFAULT_TIMESTAMP - timedelta(seconds=1)
    store_usage_events(db, [make_usage_event(ts=timestamp, tags=tags) for tags in (LABELS, {})])

    for view in ("usage_events", "usage_measures"):
        assert db.query_rows(f"SELECT {', '.join(LABELS)} FROM {view} WHERE agent != ''") == [LABELS]
    for prefix in ("", "tags."):
        filters = {prefix + name: [value] for name, value in LABELS.items()}
        (row,) = query_usage(db, UsageQuery(list(filters), filters)).rows
        assert [row[name] for name in filters] == list(LABELS.values())
    (exported,) = csv.DictReader(io.StringIO(cli("export", "--where", "tool=search").stdout))
    assert LABELS.items() <= exported.items()
    rules = "".join(
        build_rule_toml(name, extra_toml=f'above = 0\ngroup_by = "{name}"\nwhere.{name} = "reader"')
        for name in ("agent", "tags.agent")
    )
    changes = EvaluatorHarness(db, tmp_path, rules).run_step()
    assert summarize_changes(changes) == [("agent", "firing", "reader"), ("tags.agent", "firing", "reader")]
