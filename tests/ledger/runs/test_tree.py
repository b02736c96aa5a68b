import re
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

from tests.ledger.runs.run_shapes import Run
from tests.support.ledger import DEFAULT_COST, DEFAULT_TIMESTAMP, store_usage_events
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.runs import tree, tree_trace
from tokenbook_ledger.runs.listing import query_runs
from tokenbook_ledger.runs.query import RunQuery
from tokenbook_ledger.runs.tree_trace import query_trace
from tokenbook_ledger.storage.measures import MEASURES
from tokenbook_schemas.call_paths import append_segment
from tokenbook_schemas.notices import Drop

READER = {"agent": "reader", "tool": "search", "call_path": "triage/tool:search/reader"}


def load_trace(db, run):
    store_usage_events(db, run.events)
    return query_trace(db, "run")


def assert_subtotals_sum_to_the_run(trace):
    for name in MEASURES:
        expected = getattr(trace.total, name)
        assert getattr(trace.tree[0].total, name) == expected
        assert sum(getattr(node.own, name) for node in trace.tree if node.own) == expected
        assert sum(getattr(row, name) for row in trace.steps) == expected
        for rows in (trace.by_agent, trace.by_tool):
            assert sum(getattr(row.total, name) for row in rows) == expected


def test_subtotals_context_and_retries_each_have_their_own_certainty(db):
    run = Run("run").add_calls([5000], model="text-embedding-3-small", operation="embeddings", billed_output_tokens=0)
    run.add_calls([1000], {"agent": "triage", "call_path": "triage"}).add_calls([1000], READER, attempt=2)
    run.add_calls([2000], READER, billed_cache_read_tokens=2000)
    run.add_calls([1000], {"agent": "writer"}, status="cancelled", usage_state="partial", estimated_output_tokens=100)
    trace = load_trace(db, run.add_calls([0, 0], {"agent": "writer"}, usage_state="missing"))
    assert [(n.depth, n.kind, n.name, n.total.billed_cost_usd, n.total.cost_is_partial) for n in trace.tree] == [
        (0, "run", "", 4 * DEFAULT_COST + Decimal("0.0001"), True),
        (1, "agent", "triage", 3 * DEFAULT_COST, False),
        (2, "tool", "search", 2 * DEFAULT_COST, False),
        (3, "agent", "reader", 2 * DEFAULT_COST, False),
        (1, "agent", "writer", DEFAULT_COST, True),
    ]
    assert [(row.name, row.total.cost_is_partial) for row in trace.by_tool] == [("", True), ("search", False)]
    assert [row.name for row in trace.by_agent] == ["reader", "triage", "writer", ""]
    assert_subtotals_sum_to_the_run(trace)

    sizes = {series.agent: [turn.billed_input_tokens for turn in series.turns] for series in trace.context}
    assert sizes == {"reader": [1000, 2000], "writer": [None, None]}
    assert (trace.context[0].cache_hit_rate, trace.cache_hit_rate) == (2 / 3, 2 / 5)
    assert tuple(dict(trace.retries).values()) == (1, DEFAULT_COST, 0, False, False)
    assert tuple(dict(trace.failed_attempts).values()) == (1, DEFAULT_COST, Decimal("0.001"), True, False)


def test_subtotals_sum_to_the_run_beyond_every_limit(db, monkeypatch):
    monkeypatch.setattr(tree_trace, "MAX_GROUPS", 400)
    run = Run("run")
    for index in range(1100):
        worker = f"worker-{index % 550}"
        run.add_calls([100 + index], {"agent": worker, "call_path": f"lead/{worker}"})
    trace = load_trace(db, run)
    assert (trace.truncated, trace.total.calls, len(trace.tree)) == (True, 1100, tree.MAX_NODES + 2)
    assert [(node.depth, node.kind) for node in trace.tree[-2:]] == [(2, "omitted"), (1, "omitted")]
    assert trace.by_agent[-1].name is None
    assert "over 400 combinations" in trace.notes[-1]
    assert_subtotals_sum_to_the_run(trace)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (("", "a/b", "search"), [("agent", "a/b"), ("tool", "search")]),
        (("", "", "search"), [("tool", "search")]),
        (("///", "", ""), []),
        (("plan > act", "act", ""), [("agent", "plan > act"), ("agent", "act")]),
        (("plan/search/read", "read", "search"), [("agent", "plan"), ("tool", "search"), ("agent", "read")]),
        (("plan/.../read", "read", "search"), [("agent", "plan"), ("agent", "..."), ("agent", "read")]),
        ((append_segment("", "agent", "x" * 300), "x" * 300, ""), [("agent", "x" * 128)]),
    ],
)
def test_labels_complete_a_missing_or_foreign_path(labels, expected):
    assert tree.resolve_path(*labels) == expected


def test_only_an_agent_run_is_shown_as_a_tree(cli, api, db):
    run = Run("run").add_tool_loop(6, agent="\x1b[2J" + "x" * 500).add_calls([1000], {"call_path": "a/" * 200})
    store_usage_events(db, run.events + Run("answer").add_calls([1000] * 2).events)
    tree_text, findings_text = cli("trace", "run").stdout.split("\nFindings\n")
    assert max(map(len, tree_text.splitlines())) <= 120
    assert "\x1b" not in tree_text + findings_text
    assert "    tool:search" in tree_text
    assert "1. Loop: an estimated ~$0.02 was avoidable in 8 calls." in findings_text
    assert "Cache hit rate" not in cli("trace", "answer").stdout
    page = api.get("/trace?id=answer").raise_for_status().text
    assert [name for name in ("steps", "tree", "findings", "context", "retries") if f'id="{name}"' in page] == ["steps"]


def test_events_dropped_after_the_last_stored_call_make_the_run_partial(db):
    dropped_at = DEFAULT_TIMESTAMP + timedelta(seconds=30)
    drop = Drop(event_id=uuid4(), ts=dropped_at, until=dropped_at, count=3, reason="journal_full")
    store_usage_events(db, [*Run("run").add_calls([1000]).events, drop])
    period = Period(DEFAULT_TIMESTAMP, DEFAULT_TIMESTAMP + timedelta(seconds=1))
    assert query_runs(db, RunQuery(UsageQuery(period=period))).rows[0].cost_is_partial
    assert query_trace(db, "run").tree[0].total.cost_is_partial


def test_shared_trace_ids_and_unexamined_calls_are_noted(api, db):
    run = Run("run").add_calls([0] * 10, {"agent": "reader"}, usage_state="missing")
    trace = load_trace(db, run.add_calls([1000] * 10, {"agent": "writer"}, status="cancelled", tenant="globex"))
    assert trace.findings == []
    assert trace.notes == [
        "1 run could not be fully checked for a loop or uncached history:"
        " 10 or more calls have no reported input tokens",
        "2 tenants share this trace id, and each figure covers all of them",
        "10 failed or cancelled attempts were not examined for findings",
    ]
    page = api.get("/trace?id=run").text
    assert re.findall(r'<td class="n minor">(unknown|≥ 10,000|0)</td>', page) == ["≥ 10,000", "unknown"]
