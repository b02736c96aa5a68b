from datetime import UTC, date, datetime, timedelta

import pytest

from tests.ledger.corrections.helpers import load_labels, preview_retag, run_retag, start_retag
from tests.ledger.ingestion.test_jobs import OUTPUT_NOTICE, SUBMISSION, make_result
from tests.ledger.rates.pricing_helpers import assert_priced_by_the_timeline, build_discount_toml
from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_usage_events,
)
from tokenbook_ledger.corrections import history, retag
from tokenbook_ledger.corrections.completion import CorrectionResumer
from tokenbook_ledger.diagnostics.status import query_ledger_status
from tokenbook_ledger.diagnostics.verify import list_hour_groups, verify_hour_aggregates
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.ingestion import pipeline
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.card_file import read_card
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.rates import changes, repricing
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.storage import events as stored_events
from tokenbook_ledger.storage.sealer import seal_finished_periods

ACME, GLOBEX, UNTAGGED = {"tenant": "acme"}, {"tenant": "globex"}, {"tenant": ""}
ACCOUNT_RATE = '[[rate]]\nprovider = "own"\nmodel = "m"\ninput_mtok = 1\noutput_mtok = 0\n'


def append_repricing(db, toml, only_unpriced=False):
    timeline = load_timeline(db)
    card = read_card(toml, "card", timeline.current.list_prices)
    entry = changes.propose_repricing(db, timeline, card, Period(), only_unpriced=only_unpriced)
    changes.confirm_repricing(db, entry, card, "ada", "Contract", None)


def reprice_events(db, toml, **options):
    append_repricing(db, toml, **options)
    list(repricing.apply_pending_revisions(db))


def load_hourly_calls(db):
    return dict(map(dict.values, db.query_rows("SELECT tenant, sum(calls) FROM usage_hourly GROUP BY tenant")))


def test_a_retag_covers_replayed_and_late_calls_but_no_call_after_its_preview(db):
    calls = [make_usage_event(), make_usage_event(tenant="globex")]
    store_usage_events(db, calls)
    seal_cold_hours(db, 0)
    preview = preview_retag(db, UNTAGGED, ACME)
    store_usage_events(db, [make_usage_event(ts=preview.end)])

    record = run_retag(db, UNTAGGED, ACME, preview=preview)
    assert load_hourly_calls(db) == {"acme": 1, "globex": 1, "": 1}
    store_usage_events(db, [*calls, make_usage_event(), make_usage_event(ts=preview.end + timedelta(seconds=1))])

    assert load_hourly_calls(db) == {"acme": 2, "globex": 1, "": 2}
    assert (record.actor, record.events, record.cost_usd, record.is_finished) == ("ada", 1, DEFAULT_COST, True)
    with pytest.raises(UserError, match="changed after the preview"):
        start_retag(db, UNTAGGED, ACME, preview)


def test_a_new_account_changes_the_price_as_previewed(db):
    store_usage_events(db, calls := [make_usage_event(tenant="acme"), make_usage_event(tenant="globex")])
    reprice_events(db, build_discount_toml(50) + 'account = "contract"\n')

    preview = preview_retag(db, ACME, {"account": "contract"})
    record = run_retag(db, ACME, {"account": "contract"}, preview=preview)
    store_usage_events(db, calls)

    assert (preview.total.old_cost_usd, preview.total.new_cost_usd) == (DEFAULT_COST, DEFAULT_COST / 2)
    assert load_labels(db, "account, billed_cost_usd") == [("", DEFAULT_COST), ("contract", DEFAULT_COST / 2)]
    (movement,) = history.query_retag_movements(db, date(2026, 3, 1))
    assert (movement.day, movement.new_tenant, movement.new_account) == (date(2026, 3, 10), "acme", "contract")
    assert (movement.volume, movement.new_cost_usd - movement.old_cost_usd) == (1101, record.change_usd)
    assert history.query_retag_movements(db, date(2026, 3, 1), after=record.recorded_at) == []


def test_a_retag_that_crashes_before_invalidation_is_flagged_until_a_worker_finishes_it(db, monkeypatch):
    store_usage_events(db, [make_usage_event()])
    seal_cold_hours(db, 0)
    monkeypatch.setattr(stored_events, "invalidate_slices", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_retag(db, UNTAGGED, ACME)
    monkeypatch.undo()

    assert query_ledger_status(db).unfinished_corrections == [1]
    assert "retag 1 has moved only part" in query_ingestion_gaps(db, Period()).reasons[0]
    with pytest.raises(UserError, match="Correction 1 is still being written"):
        preview_retag(db, ACME, GLOBEX)
    resumer = CorrectionResumer(db)
    resumer.run_round()
    assert not history.query_correction(db, 1).is_finished  # its command may still be running
    resumer.run_round()

    assert load_hourly_calls(db) == {"acme": 1}
    assert query_ingestion_gaps(db, Period()).reasons == []


@pytest.mark.slow
def test_chained_and_undone_retags_keep_every_rollup_exact(unmerged_db):
    db = unmerged_db
    calls = [make_usage_event(tenant="acme", feature=feature, user_id="u", trace_id="t") for feature in ("x", "y")]
    store_usage_events(db, calls)
    for where, labels in ((ACME, GLOBEX), (GLOBEX | {"feature": "x"}, {"feature": "z"}), (GLOBEX, ACME)):
        seal_finished_periods(db)
        run_retag(db, where, labels)
    expected = [("acme", "y"), ("acme", "z")]
    assert load_labels(db, "tenant, feature") == expected
    assert not any(verify_hour_aggregates(db, hours, repair=False) for hours in list_hour_groups(db, Period()))
    assert db.query_rows("SELECT DISTINCT feature FROM usage_metrics ORDER BY 1") == [
        {"feature": "y"},
        {"feature": "z"},
    ]
    db.execute("TRUNCATE TABLE usage_raw")
    store_usage_events(db, calls)
    assert load_labels(db, "tenant, feature") == expected


@pytest.mark.slow
def test_a_retag_outranks_the_price_of_a_fill_that_the_new_account_does_not_need(db):
    store_usage_events(db, calls := [make_usage_event(provider="own", model="m", tenant="acme")])
    reprice_events(db, ACCOUNT_RATE + 'account = "contract"\n')
    reprice_events(db, ACCOUNT_RATE.replace("= 1", "= 2"), only_unpriced=True)
    run_retag(db, ACME, {"account": "contract"})
    store_usage_events(db, calls)
    assert [(account, float(cost)) for account, cost in load_labels(db, "account, billed_cost_usd")] == [
        ("contract", 0.001)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("is_retagged", [True, False], ids=["retagged", "resent"])
def test_a_fill_does_not_overwrite_the_price_of_a_row_that_changed_after_it_was_read(db, monkeypatch, is_retagged):
    call = make_usage_event(provider="own", model="m", tenant="acme", fixed_ts=True)
    store_usage_events(db, [call])
    reprice_events(db, ACCOUNT_RATE + 'account = "contract"\n')
    write_price_updates = repricing.write_price_updates

    def change_account_then_write(db, condition, updates):
        updates = list(updates)
        if is_retagged:
            run_retag(db, ACME, {"account": "contract"})
        else:
            store_usage_events(db, [call.model_copy(update={"account": "contract"})])
        write_price_updates(db, condition, updates)

    monkeypatch.setattr(repricing, "write_price_updates", change_account_then_write)
    reprice_events(db, ACCOUNT_RATE.replace("= 1", "= 2"), only_unpriced=True)
    assert load_labels(db, "account, toFloat64(billed_cost_usd)") == [("contract", 0.001)]


@pytest.mark.slow
@pytest.mark.parametrize(("module", "name"), [(repricing, "write_price_updates"), (pipeline, "write_events")])
def test_a_write_that_overlaps_a_retag_does_not_restore_the_old_labels(db, monkeypatch, module, name):
    store_usage_events(db, [make_usage_event(tenant="acme")])
    rows = stored_events.read_events(db, "true")

    def retag_then_write(*_):
        monkeypatch.undo()
        run_retag(db, ACME, GLOBEX | {"account": "other"})
        stored_events.write_events(db, price_events(rows, load_timeline(db)))

    monkeypatch.setattr(module, name, retag_then_write)
    if module is repricing:
        reprice_events(db, build_discount_toml(50))
    else:
        store_usage_events(db, [make_usage_event(tenant="acme")])

    assert set(load_labels(db, "tenant, account")) == {("globex", "other")}
    assert_priced_by_the_timeline(db)


@pytest.mark.slow
def test_a_late_duplicate_or_resent_copy_of_a_retagged_call_counts_once(db):
    ids = {"response_id": "chatcmpl-0123456789abcdef"}
    proxy, caller = make_usage_event(**ids, tags={"via": "gateway"}), make_usage_event(**ids, tenant="acme")
    resent = make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(minutes=10))
    store_usage_events(db, [proxy, resent])
    run_retag(db, UNTAGGED, GLOBEX, to=(resent.ts + timedelta(seconds=1)).isoformat())

    store_usage_events(db, [caller, resent.model_copy(update={"ts": resent.ts + timedelta(minutes=1)})])

    assert load_labels(db, "tenant") == [
        ("acme",),
        ("globex",),
    ]  # the merged call has a tenant, so it no longer matches
    run_retag(db, ACME, {"feature": "chat"})
    store_usage_events(db, [proxy, caller, resent])
    assert load_labels(db, "tenant, feature") == [("acme", "chat"), ("globex", "")]
    assert query_ledger_totals(db) == (2, 2 * DEFAULT_COST)


@pytest.mark.slow
def test_a_retagged_result_takes_the_corrected_labels_of_its_late_submission(db):
    store_usage_events(db, [make_result(0), make_usage_event(tenant="acme")])
    run_retag(db, UNTAGGED, {"tenant": "unknown"})
    run_retag(db, ACME, GLOBEX)
    store_usage_events(db, [SUBMISSION, OUTPUT_NOTICE])
    assert load_labels(db, "tenant") == [("globex",)] * 3


@pytest.mark.slow
def test_expired_hours_are_refused_or_reported(db):
    recent = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(days=1)
    store_usage_events(db, [make_usage_event(), make_usage_event(ts=recent)])
    db.insert_rows("retention_floors", [{"kept_from": recent}])
    with pytest.raises(UserError, match="past the retention limit"):
        preview_retag(db, UNTAGGED, ACME, **{"from": "2026-03"})
    preview = preview_retag(db, UNTAGGED, ACME)
    assert (preview.total.events, preview.start) == (1, recent)
    assert "past the retention limit, and keep their labels" in preview.notes[0]

    job = start_retag(db, UNTAGGED, ACME, preview)
    assert next(job).done == 0  # nothing is recorded yet
    db.insert_rows("retention_floors", [{"kept_from": (cutoff := recent + timedelta(hours=1))}])
    assert repricing.run_job(job).correction.expired_before == cutoff
    assert load_labels(db, "tenant") == [("",), ("",)]


@pytest.mark.slow
def test_the_preview_sums_to_its_total_and_names_a_closed_month(db, monkeypatch):
    monkeypatch.setattr(retag, "MAX_PREVIEW_GROUPS", 1)
    calls = [make_usage_event(tenant=tenant, feature="x") for tenant in ("a", "a", "b", "acme")]
    store_usage_events(db, [*calls, make_usage_event(tenant="c", feature="x", model="unlisted")])
    db.insert_rows("closed_months", [{"month": date(2026, 3, 1)}])
    preview = preview_retag(db, {"feature": "x"}, ACME)
    assert [(row.labels, row.events) for row in preview.rows] == [({"tenant": "a"}, 2)]
    assert (preview.other.events, preview.other.old_partial_events, preview.total.events) == (2, 1, 4)
    assert preview.notes == ["2026-03 is closed. Its statement keeps its figures, and gets an adjustment."]
