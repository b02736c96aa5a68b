"""A report is partial if the ledger lacked records when it read its sums, even if they are stored before it ends."""

import re
from datetime import UTC, datetime

import pytest

from tests.ledger.budgets.builders import load_budgets, make_budget
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_raw_records, store_usage_events
from tokenbook_ledger.budgets.reports import BudgetFilter, query_budget_report
from tokenbook_ledger.periods import DAY, HOUR
from tokenbook_ledger.rag.answers import query_answer_costs
from tokenbook_ledger.rates.preview import preview_repricing, preview_what_if
from tokenbook_ledger.rates.repricing import run_job
from tokenbook_ledger.rates.requests import RepriceRequest, WhatIfRequest
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.runs import tree_trace
from tokenbook_ledger.runs.findings import query_findings
from tokenbook_ledger.runs.listing import RunQuery, query_runs
from tokenbook_ledger.runs.tree_turns import query_attempt_summary
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.progress import ProgressRecorder


def is_budget_report_partial(db):
    budgets = load_budgets(db, make_budget("all", 15, "month"))
    return query_budget_report(db, budgets, BudgetFilter(), 10).rows[0].spent_is_partial


def is_repricing_preview_partial(db):
    request = RepriceRequest.model_validate({"from": f"{datetime.now(UTC) - DAY:%F}"})
    return run_job(preview_repricing(db, request)).total.cost_before_is_partial


PARTIAL_FLAG_READERS = {
    "usage": lambda db: query_usage(db, UsageQuery()).total.cost_is_partial,
    "runs": lambda db: query_runs(db, RunQuery()).rows[0].cost_is_partial,
    "rag": lambda db: query_answer_costs(db, UsageQuery()).workflows[0].cost_is_partial,
    "retries": lambda db: query_attempt_summary(db, UsageQuery()).retries.cost_is_partial,
    "findings": lambda db: query_findings(db, UsageQuery()).notes,
    "what-if": lambda db: run_job(preview_what_if(db, WhatIfRequest())).total.cost_before_is_partial,
    "re-pricing": is_repricing_preview_partial,
    "budgets": is_budget_report_partial,
}


def open_worker_lag(db):
    recorder, now = ProgressRecorder(db, "usage"), datetime.now(UTC)
    recorder.record_offsets(now - DAY, {0: 1}, {0: 1})
    return lambda: recorder.record_offsets(now + DAY, {0: 1}, {0: 1})


def open_dead_letter(db):
    store_raw_records(db, [b"not JSON"], first_offset=10)
    return lambda: db.execute("TRUNCATE TABLE dead_letter_records")


@pytest.mark.parametrize("open_gap", [open_worker_lag, pytest.param(open_dead_letter, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_partial", PARTIAL_FLAG_READERS.values(), ids=PARTIAL_FLAG_READERS)
def test_a_report_is_partial_if_a_gap_closes_after_its_first_read_of_events(db, monkeypatch, is_partial, open_gap):
    def close_gap_after(read):
        def read_and_close_gap(database, sql, *args, **options):
            result = read(database, sql, *args, **options)
            if re.search(r"FROM (usage_|run_|scope_)", sql):
                close_gap()
            return result

        return read_and_close_gap

    store_usage_events(db, [make_usage_event(ts=datetime.now(UTC), trace_id="run", attempt=2) for _ in range(3)])
    close_gap = open_gap(db)
    for name in ("query_rows", "query_frame"):
        monkeypatch.setattr(Database, name, close_gap_after(getattr(Database, name)))
    assert is_partial(db)
    assert not is_partial(db)


def test_a_trace_is_partial_if_the_worker_stores_its_later_calls_after_they_are_listed(db, monkeypatch):
    def list_and_catch_up(*args, **options):
        events = query_events(*args, **options)
        store_usage_events(db, [make_usage_event(ts=DEFAULT_TIMESTAMP + HOUR, trace_id="run")])
        recorder.record_offsets(DEFAULT_TIMESTAMP + DAY, {0: 2}, {0: 2})
        return events

    recorder, query_events = ProgressRecorder(db, "usage"), tree_trace.query_events
    store_usage_events(db, [make_usage_event(trace_id="run")])
    recorder.record_offsets(DEFAULT_TIMESTAMP, {0: 1}, {0: 1})
    monkeypatch.setattr(tree_trace, "query_events", list_and_catch_up)
    total = tree_trace.query_trace(db, "run").total
    assert (total.calls, total.cost_is_partial) == (1, True)
