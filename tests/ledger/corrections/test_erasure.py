import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from tests.console.otlp.spans import CHAT_ATTRIBUTES
from tests.console.otlp.test_late_labels import CALL, ROOT, TOOL, build_span, store_spans
from tests.ledger.alerts.harness import EvaluatorHarness, build_budget_toml, build_rule_toml
from tests.ledger.budgets.builders import load_budgets, make_budget, store_budgets
from tests.ledger.corrections.helpers import (
    find_tables_containing,
    load_labels,
    preview_erasure,
    run_erasure,
    run_retag,
    start_erasure,
)
from tests.ledger.corrections.test_retag import reprice_events
from tests.ledger.ingestion.test_jobs import OUTPUT_NOTICE, SUBMISSION, make_result
from tests.ledger.rates.pricing_helpers import build_discount_toml
from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_raw_records,
    store_usage_events,
)
from tokenbook_ledger.corrections import completion
from tokenbook_ledger.corrections.completion import resume_corrections
from tokenbook_ledger.corrections.erasure import events as erased_events
from tokenbook_ledger.diagnostics.verify import list_hour_groups, verify_hour_aggregates
from tokenbook_ledger.feed.publishing import publish_batch
from tokenbook_ledger.ingestion.corrections.progress import load_due_rechecks
from tokenbook_ledger.periods import Period
from tokenbook_ledger.rates.repricing import run_job
from tokenbook_ledger.storage.answer_links import iter_linked_batches
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.seal import find_cold_periods, seal_periods
from tokenbook_ledger.storage.sealer import seal_finished_periods
from tokenbook_schemas.limits import AGENT_LABELS
from tokenbook_schemas.notices import Outcome

RECENT = DEFAULT_TIMESTAMP - timedelta(seconds=1)
USER = {"tenant": "acme", "user_id": "user-42"}
PER_USER_RULE = build_rule_toml(extra_toml='above = 0.001\ngroup_by = ["tenant", "user_id"]')
RESPONSE = {"response_id": "chatcmpl-0123456789abcdef"}


@pytest.fixture
def unmerged_db(db):
    """No merge removes an old version of a row. Unlike after `SYSTEM STOP MERGES`, mutations still run."""
    tables = ["usage_raw", "span_nodes", "dead_letter_records", "budget_records"]
    for table in tables:
        db.execute(f"ALTER TABLE {table} MODIFY SETTING max_bytes_to_merge_at_max_space_in_pool = 1")
    yield db
    for table in tables:
        db.execute(f"ALTER TABLE {table} RESET SETTING max_bytes_to_merge_at_max_space_in_pool")


@pytest.fixture(autouse=True)
def _recheck_without_delay(monkeypatch):
    monkeypatch.setattr(completion, "RECHECK_DELAY", timedelta())


def seal_identifier_rollups(db):
    """Unlike the worker, this also seals the users' rollups of periods that no budget reads."""
    for rollup in (rollup for rollup in ROLLUPS if rollup.holds_identifiers):
        if rollup.is_linked:
            list(iter_linked_batches(db))
        seal_periods(db, find_cold_periods(db, rollup, 0), [rollup])


def run_rechecks(db):
    run_job(resume_corrections(db))


def store_user_in_every_table(db, directory):
    harness = EvaluatorHarness(db, directory, PER_USER_RULE + build_budget_toml("old", 1, "month", **USER))
    tags = {name: f"user-42-{name}" for name in ("email", "k", *AGENT_LABELS)}
    call = make_usage_event(**USER, ts=RECENT, trace_id="user-42-trace", prompt_profile="user-42", tags=tags)
    call = call.model_copy(update={"estimated_question_tokens": 1000})
    outcome = Outcome(event_id=uuid4(), ts=DEFAULT_TIMESTAMP, trace_id=call.trace_id, correct=True)
    store_usage_events(db, [call.model_copy(update={"event_id": uuid4(), "tenant": "typo"}), call, outcome])
    store_raw_records(db, [json.dumps(USER).encode()])
    store_spans(db, CALL, TOOL, ROOT)
    store_budgets(db, make_budget("user-42-daily", "0.001", **USER))
    publish_batch(db, Period())
    run_retag(db, USER | {"tenant": "typo"}, {"tenant": "acme"}, reason="user-42 is with acme")
    harness.run_step()
    harness.path.write_text(PER_USER_RULE)
    harness.evaluator = harness.create_evaluator()
    harness.run_step()
    seal_identifier_rollups(db)


def test_no_table_has_the_id_after_an_erasure_and_no_total_changes(unmerged_db, tmp_path):
    db = unmerged_db
    store_user_in_every_table(db, tmp_path)
    totals = query_ledger_totals(db)
    assert find_tables_containing(db, "user-42") == {
        *("usage_raw", "feed_entries", "span_nodes", "outcome_notices", "dead_letter_records", "corrections"),
        *("alert_changes", "alert_rule_sets", "budget_records"),
        *(rollup.table for rollup in ROLLUPS if rollup.holds_identifiers),
    }

    record = run_erasure(db, **USER, reason="Request of user-42")

    assert find_tables_containing(db, "user-42") == set()
    assert query_ledger_totals(db) == totals
    assert (record.events, record.reason, record.where) == (3, "Request of erased", USER | {"user_id": "erased"})


@pytest.mark.slow
def test_erasing_user_512_changes_no_row_of_another_user_or_tenant(db, tmp_path):
    per_tag_rule = build_rule_toml("chunks", extra_toml='above = 0.001\ngroup_by = ["tenant", "tags.chunk_size"]')
    harness = EvaluatorHarness(db, tmp_path, PER_USER_RULE + per_tag_rule)
    users = [("acme", "512"), ("acme", "5120"), ("globex", "512"), ("", "512"), ("512", "acme")]
    records = [{"tenant": tenant, "user_id": user_id, "tags": {"chunk_size": "512"}} for tenant, user_id in users]
    store_usage_events(db, [make_usage_event(ts=RECENT, **record) for record in records])
    store_raw_records(db, [json.dumps(record).encode() for record in records])
    other_user = {"tokenbook.tenant": "globex", "user.id": "512"}
    store_spans(db, build_span(1, 0, other_user), build_span(2, 1, CHAT_ATTRIBUTES))
    store_budgets(db, make_budget("other", tenant="globex", user_id="512"), make_budget("any", user_id="512"))
    harness.run_step()
    seal_finished_periods(db)

    def load_rows():
        return [
            *db.query_rows("SELECT tenant, user_id, tags FROM usage_events ORDER BY event_id"),
            *db.query_rows("SELECT payload FROM dead_letter_records ORDER BY offset"),
            *db.query_rows("SELECT * FROM span_nodes ORDER BY span_id"),
            *db.query_rows("SELECT * FROM budget_records ORDER BY ALL"),
            *db.query_rows("SELECT summary, body FROM alert_history ORDER BY alert_id"),
        ]

    rows_before = load_rows()
    assert preview_erasure(db, "acme", "512").notes[0] == "The id stays in 3 events of other tenants: '', 'globex'."
    run_erasure(db, "acme", "512")
    changed = [(before, after) for before, after in zip(rows_before, load_rows(), strict=True) if before != after]

    *events_and_dead_letters, (alert_before, alert_after) = changed
    assert events_and_dead_letters == [
        (records[0], {"tenant": "acme", "user_id": "", "tags": {}}),
        ({"payload": json.dumps(records[0])}, {"payload": None}),
    ]
    assert "(tenant=acme, user_id=512)" in alert_before["summary"]
    assert alert_after == {
        name: text.replace("user_id=512", "user_id=erased").replace('"user_id":"512"', '"user_id":"erased"')
        for name, text in alert_before.items()
    }
    assert not any(verify_hour_aggregates(db, hours, repair=False) for hours in list_hour_groups(db, Period()))


def test_an_erasure_covers_that_user_of_that_tenant_in_a_replay_but_no_later_call(db):
    users = [USER, USER | {"user_id": "user-421"}, USER | {"tenant": "globex"}]
    store_usage_events(db, calls := [make_usage_event(**user) for user in users])
    record = run_erasure(db, **USER)
    expected = [("acme", ""), ("acme", "user-421"), ("globex", "user-42")]
    assert load_labels(db, "tenant, user_id") == expected

    store_usage_events(db, [*calls, make_usage_event(**USER), make_usage_event(**USER, ts=record.end)])

    assert load_labels(db, "tenant, user_id") == sorted([*expected, ("acme", ""), ("acme", "user-42")])


@pytest.mark.slow
def test_a_replay_and_a_repricing_leave_the_id_in_no_table(unmerged_db):
    db = unmerged_db

    def store_records():
        store_spans(db, CALL, TOOL)
        store_spans(db, ROOT)
        store_usage_events(db, [caller, proxy])
        store_raw_records(db, [json.dumps(USER).encode()])

    ids = {"response_id": "chatcmpl-fedcba9876543210", "ts": DEFAULT_TIMESTAMP + timedelta(hours=2)}
    caller, proxy = make_usage_event(**ids, **USER), make_usage_event(**ids, tags={"via": "gateway"})
    store_records()
    totals = query_ledger_totals(db)
    run_erasure(db, **USER)
    assert find_tables_containing(db, "user-42") == set()
    run_rechecks(db)

    store_records()
    assert find_tables_containing(db, "user-42") == {"span_nodes"}
    assert load_due_rechecks(db) == [1]
    run_rechecks(db)

    assert load_due_rechecks(db) == []
    assert query_ledger_totals(db) == totals
    reprice_events(db, build_discount_toml(50))
    assert find_tables_containing(db, "user-42") == set()
    assert load_labels(db, "tenant") == [("acme",)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("is_proxy_late", [False, True])
def test_a_late_duplicate_counts_once_and_keeps_the_retag_of_the_erased_user(unmerged_db, is_proxy_late):
    db = unmerged_db
    caller = make_usage_event(**RESPONSE, **USER)
    proxy = make_usage_event(**RESPONSE, tags={"via": "gateway"}, trace_id="user-42-trace")
    first, late = (caller, proxy) if is_proxy_late else (proxy, caller)
    store_usage_events(db, [first, make_usage_event(**USER)])
    run_retag(db, {"user_id": "user-42"}, {"tenant": "globex"})
    run_erasure(db, "globex", "user-42")

    store_usage_events(db, [late])
    run_retag(db, {"tenant": "globex"}, {"feature": "chat"})

    assert load_labels(db, "tenant, feature, user_id, trace_id") == [("globex", "chat", "", "")] * 2
    assert query_ledger_totals(db) == (2, 2 * DEFAULT_COST)
    run_rechecks(db)
    assert find_tables_containing(db, "user-42") == set()


@pytest.mark.slow
def test_a_hidden_span_without_a_tenant_is_erased_with_its_call(unmerged_db):
    db = unmerged_db
    span = CALL._replace(parent_id="", attributes=CALL.attributes | {"user.id": "user-42"}, resource={})
    store_usage_events(db, [make_usage_event(**RESPONSE, tenant="acme")])
    store_spans(db, span)
    assert load_labels(db, "tenant, user_id") == [("acme", "user-42")]
    run_erasure(db, **USER)
    assert find_tables_containing(db, "user-42") == set()

    store_spans(db, span)
    run_rechecks(db)

    assert find_tables_containing(db, "user-42") == set()
    assert load_labels(db, "tenant, user_id") == [("acme", "")]


@pytest.mark.slow
def test_an_erasure_before_a_retag_of_the_tenant_covers_late_results_and_replays(db):
    store_usage_events(db, [submission := SUBMISSION.model_copy(update=USER)])
    run_erasure(db, **USER)
    run_retag(db, {"tenant": "acme"}, {"tenant": "globex"})
    store_usage_events(db, [submission, OUTPUT_NOTICE, make_result(0)])
    assert load_labels(db, "tenant, user_id") == [("globex", "")] * 2


@pytest.mark.slow
def test_the_preview_names_the_tenant_that_a_retag_moved_the_user_to(db):
    store_usage_events(db, [make_usage_event(**USER)])
    run_retag(db, {"tenant": "acme"}, {"tenant": "globex"})
    preview = preview_erasure(db, **USER)
    assert preview.events == 0
    assert preview.notes[-1] == "A retag moved calls of this user to 'globex'. Erase the user there too."


@pytest.mark.slow
def test_an_erasure_that_crashes_before_invalidation_resumes_from_the_hash(db, monkeypatch):
    store_usage_events(db, [make_usage_event(**USER)])
    seal_identifier_rollups(db)
    monkeypatch.setattr(erased_events, "invalidate_minutes", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_erasure(db, **USER)
    monkeypatch.undo()
    db.execute("OPTIMIZE TABLE usage_raw FINAL")

    assert run_job(resume_corrections(db)).resumed == [1]
    assert find_tables_containing(db, "user-42") == set()


@pytest.mark.slow
def test_an_erasure_covers_expired_rows_without_invalidating_their_totals(db):
    store_usage_events(db, [make_usage_event(**USER), make_usage_event(tenant="globex")])
    seal_identifier_rollups(db)
    seal_cold_hours(db, 0)
    db.insert_rows("retention_floors", [{"kept_from": datetime(2026, 4, 1, tzinfo=UTC)}])
    db.execute("ALTER TABLE usage_raw DELETE WHERE tenant = 'globex' SETTINGS mutations_sync = 2")
    run_erasure(db, **USER)
    assert find_tables_containing(db, "user-42") == set()
    assert db.query_value("SELECT sum(calls) FROM usage_hourly") == 2


def test_an_erasure_deletes_the_outdated_seals_of_a_call_whose_user_was_revised(db):
    user_rollups = [rollup for rollup in ROLLUPS if rollup.name.startswith("user_")]
    store_usage_events(db, [call := make_usage_event(**USER)])
    for rollup in user_rollups:
        seal_periods(db, find_cold_periods(db, rollup, 0), [rollup])
    store_usage_events(db, [call.model_copy(update={"event_revision": 1, "user_id": "user-7"})])
    run_erasure(db, **USER)
    assert find_tables_containing(db, "user-42") == set()
    assert load_labels(db, "user_id") == [("user-7",)]


@pytest.mark.slow
def test_a_revision_that_names_another_user_is_not_erased(unmerged_db):
    db = unmerged_db
    store_usage_events(db, [call := make_usage_event(**USER)])
    run_erasure(db, **USER)
    store_usage_events(db, [call.model_copy(update={"event_revision": 1, "user_id": "user-7"})])
    run_rechecks(db)
    assert load_labels(db, "user_id") == [("user-7",)]


@pytest.mark.slow
def test_erasing_a_users_budgets_leaves_the_other_budgets_applied_and_writable(db):
    store_usage_events(db, [make_usage_event(**USER)])
    store_budgets(db, make_budget("own", **USER), make_budget("moved", period="week", **USER))
    store_budgets(db, make_budget("moved", period="week", tenant="acme"))

    run_erasure(db, **USER)

    assert find_tables_containing(db, "user-42") == set()
    assert load_budgets(db).key_sets == [("tenant",)]
    store_budgets(db, make_budget("moved", 20, "week", tenant="acme"), make_budget("new", 5, **USER))
    run_rechecks(db)
    budgets = db.query_rows("SELECT name, limit_usd, revision FROM stored_budgets ORDER BY name")
    assert [tuple(row.values()) for row in budgets] == [("moved", 20, 4), ("new", 5, 4)]


@pytest.mark.slow
def test_an_alert_that_resolves_after_an_erasure_does_not_restore_the_id(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, PER_USER_RULE)
    harness.store_cost_event(1, **USER)
    harness.run_step()
    run_job(start_erasure(db, **USER))
    harness.path.write_text("rule = []")
    changes = [change for _ in range(3) for change in harness.run_step()]
    assert ("resolved", "erased") in [(change.state, change.labels["user_id"]) for change in changes]
    assert find_tables_containing(db, "user-42") == set()
