"""The requests whose responses are pinned, in execution order, and the steps that change the ledger between them."""

import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path

from genai_prices.data import providers

from tests.contract import dataset
from tests.contract.dataset import build_event, build_event_id, format_json_lines
from tests.ledger.rates.published_prices import NEW_MODEL, build_published_providers
from tests.support.console import ADMIN_TOKEN
from tokenbook_ledger.feed.cursor import Cursor
from tokenbook_schemas.event import EARLIEST_TS

WAIT_TIMEOUT_S = 30
STORED_BUDGET = {"name": "acme/weekly", "tenant": "acme", "period": "week", "limit_usd": 25, "thresholds": []}
BUDGET_STATE_REQUEST = {
    "claims": [{"scope": ["acme", None, None]}],
    "rate_keys": [{"provider": "openai", "model": "gpt-4o"}],
}


class Case:
    """One request. `case_id` is `<area>.<name>`, and `request` is `<method> <URL>`.

    `token` is `admin`, `owner` (the Unix socket), `invalid`, None, or the name of a token that an earlier case created.
    `options` are httpx2's. An option may be a function of the `Session`, and `url` replaces the URL in `request`.
    `sort_body` sorts the lists in the response whose order depends on random ids or on timing, or masks values.
    """

    def __init__(self, case_id, request, token="admin", sort_body=None, **options):
        self.id, self.token, self.sort_body, self.options = case_id, token, sort_body, options
        self.method, self.url = request.split(" ", 1)


@dataclass
class Session:
    client: object
    owner_client: object = None
    rules_path: Path | None = None
    responses: dict = field(default_factory=dict)
    """By case id: the response, or the exception that the request raised."""

    def run_steps(self, steps):
        for step in steps:
            if isinstance(step, Case):
                try:
                    self.responses[step.id] = self._send_request(step)
                except Exception as error:
                    self.responses[step.id] = error
            else:
                step(self)

    def get_json(self, case_id):
        return self.responses[case_id].raise_for_status().json()

    def run_sql(self, sql, *, write=False):
        response = self.owner_client.post("/v1/sql", json={"sql": sql, "write": write})
        assert response.status_code == 200, response.text
        return response.json().get("data")

    def insert_rows(self, table, *rows):
        self.run_sql(f"INSERT INTO {table} FORMAT JSONEachRow\n{format_json_lines(rows)}", write=True)

    def _send_request(self, case):
        client = self.owner_client if case.token == "owner" else self.client
        options = {name: value(self) if callable(value) else value for name, value in case.options.items()}
        request = client.build_request(case.method, **{"url": case.url} | options)
        request.headers.pop("authorization", None)
        if case.token not in (None, "owner"):
            secret = {"admin": ADMIN_TOKEN, "invalid": "dummy-invalid-token"}.get(case.token)
            secret = secret or self.get_json(f"tokens.create_{case.token}")["token"]
            request.headers["authorization"] = f"Bearer {secret}"
        return client.send(request)


def wait_until(condition, description):
    deadline = time.monotonic() + WAIT_TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"Timed out after {WAIT_TIMEOUT_S} s waiting until {description}."
        time.sleep(0.1)


def wait_for_worker(session):
    started_at = datetime.now(UTC)

    def is_stored():
        data_through = session.client.get("/v1/status").raise_for_status().json()["data_through"]
        return data_through and datetime.fromisoformat(data_through) > started_at

    wait_until(is_stored, f"data_through is after {started_at}")


def insert_list_prices(session):
    """Adds revision 2, which covers all time with `dataset.LIST_PRICES`."""
    card_id, start, end = "0123456789abcdef", "2020-01-01 00:00:00", "2100-01-01 00:00:00"
    session.insert_rows("list_prices", {"id": dataset.LIST_PRICES_ID, "document": dataset.LIST_PRICES})
    session.insert_rows("rate_cards", {"id": card_id, "list_prices": dataset.LIST_PRICES_ID, "own": "{}"})
    session.insert_rows("rate_timeline_progress", {"revision": 2, "through": end})
    entry = {"revision": 2, "kind": "apply", "card": card_id, "start": start, "end": end, "actor": "test"}
    session.insert_rows("rate_timeline", entry | {"reason": "Fixed list prices", "recorded_at": "2026-01-01 00:00:00"})


def insert_pipeline_faults(session):
    """Uses SQL because the partition and offset of a produced record, and so its dead letter's id, vary."""
    payloads = [dataset.DEAD_LETTER_PAYLOAD, None, json.dumps(build_event(401)), "not JSON"]
    letters = [
        {"id": f"{offset:016x}", "topic": "usage", "partition": 1, "offset": offset, "payload": payload}
        | {"received_at": f"2026-03-10 13:00:0{offset}.250", "reason": "invalid"}
        | ({"field": "event_id", "ts": "2026-03-10 12:30:00"} if offset == 0 else {})
        for offset, payload in enumerate(payloads)
    ]
    session.insert_rows("dead_letter_records", *letters)
    gap = {"topic": "usage", "topic_id": "topic-1", "start": "2026-03-10 01:00:00", "end": "2026-03-10 02:00:00"}
    session.insert_rows("offset_gap_records", gap | {"first_offset": 7, "reason": "expired", "record_count": 5})


def start_rules(session):
    session.rules_path.write_text(dataset.RULES)


def wait_for_alerts(session):
    sql = "SELECT count() FROM alert_deliveries WHERE status = 'sent'"
    wait_until(lambda: session.run_sql(sql)[0][0] >= dataset.RULE_ALERT_COUNT, "all alerts are delivered")


def insert_unaggregated_event(session):
    """Copies an event to an hour that has no counter, so that the aggregates differ from `usage_raw`."""
    columns = "* REPLACE (toDateTime64('2026-01-05 08:15:00', 6, 'UTC') AS ts)"
    source = f"usage_raw FINAL WHERE event_id = '{build_event_id(7)}'"
    session.run_sql(f"INSERT INTO usage_raw SELECT {columns} FROM {source}", write=True)


def build_upload(text, name="bill.csv"):
    return {"file": (name, text.encode())}


def build_current_bill(_):
    """The provider has no current events: the cause of a gap would otherwise depend on their time of day."""
    return build_upload(f"date,provider,model,cost\n{datetime.now(UTC):%F},local,embedder,1.00\n")


def build_update(_):
    published = build_published_providers(providers)
    next(provider for provider in published if provider["id"] == "openai")["models"].append(NEW_MODEL)
    return {"document": json.dumps(published)}


def build_update_confirmation(session):
    return build_update(session) | session.get_json("rates.update_preview")["confirm"] | {"reason": "A new model"}


def mask_filter(body):
    """The console builds the filter in the background, with a random salt."""
    body.update(filter_salt=None, filter_bits=None)


def mask_hashes(body):
    """The hashes of the uploaded list and of its card depend on the installed list."""
    body.update(json.loads(re.sub(r"\b([0-9a-f]{12}|[0-9a-f]{16}|[0-9a-f]{64})\b", "<hash>", json.dumps(body))))


def build_confirmation(session):
    return session.get_json("rates.preview")["confirm"] | {"reason": "Backdated contracts"}


def build_retag_confirmation(session):
    return RETAG_BODY | session.get_json("corrections.retag_preview")["confirm"] | {"reason": "Renamed feature"}


def get_bill_url(session):
    return f"/v1/bills/{session.get_json('bills.list')['bills'][0]['bill']}"


def get_restore_preview_url(session):
    return f"/v1/bills/{session.get_json('bills.remove')['bill']}/restore?preview=true"


def get_alert_key(alert):
    return alert["rule"], sorted(alert["labels"].items())


def sort_alert_history(body):
    body["rows"].sort(key=get_alert_key)


def sort_active_alerts(body):
    """Within one severity, the order depends on the evaluation round in which each alert fired."""
    groups = groupby(body["active"], lambda alert: alert["severity"])
    body["active"] = [alert for _, alerts in groups for alert in sorted(alerts, key=get_alert_key)]


MARCH = "from=2026-03&to=2026-04"
RETAG_BODY = {"where": {"tenant": "acme"}, "set": {"feature": "renamed"}, "from": "2026-03", "to": "2026-04"}
ERASURE_BODY = {"tenant": "acme", "user_id": "user-42"}
MARCH_BODY = {"from": "2026-03", "to": "2026-04"}
EXPIRY = {"duration": "1h", "reason": "A load test"}
BACKTEST_PERIOD = {"from": "2026-03-10", "to": "2026-03-11"}
OWN_CARD = {"text": dataset.RATE_CARD, "keep_list_prices": True}
CHANGED_CARD = {"text": dataset.CHANGED_RATE_CARD, "keep_list_prices": True}
REVISED_BILL = build_upload(dataset.REVISED_COST_BILL)
NDJSON = {"accept": "application/x-ndjson"}
TARIFF = "GET /v1/rates/cards/current/tariff"

# No worker has run on this ledger, so the freshness fields are null.
EMPTY_LEDGER_STEPS = [
    Case("operations.empty_health", "GET /healthz", None),
    Case("operations.empty_status", "GET /v1/status"),
    Case("operations.empty_dead_letters", "GET /v1/dead-letters"),
    Case("operations.empty_replay", "POST /v1/dead-letters/replay", json={"all": True}),
    Case("operations.empty_discard", "POST /v1/dead-letters/discard", json={"all": True}),
    Case("operations.empty_verify_plan", "GET /v1/verify"),
    Case("operations.empty_probe", f"GET /v1/probes/{build_event_id(306)}"),
    Case("tokens.empty_list", "GET /v1/tokens"),
    Case("usage.empty_total", "GET /v1/usage"),
    Case("usage.empty_comparison", f"GET /v1/usage?group_by=tenant&{MARCH}&compare=1d"),
    Case("usage.empty_events", "GET /v1/events"),
    Case("usage.empty_trace", "GET /v1/traces/trace-1"),
    Case("usage.empty_runs", "GET /v1/runs"),
    Case("usage.empty_run_findings", "GET /v1/runs/findings"),
    Case("export.empty_csv", "GET /v1/export"),
    Case("export.empty_focus", "GET /v1/export?format=focus"),
    Case("rates.empty_list", "GET /v1/rates"),
    Case("rates.empty_card", "GET /v1/rates/cards/current"),
    Case("rates.empty_diff", "POST /v1/rates/diff", json={}),
    Case("rates.empty_impact", "GET /v1/rates/impact"),
    Case("rates.empty_what_if", "POST /v1/rates/what-if", json=MARCH_BODY),
    Case("rates.empty_preview", "POST /v1/rates/reprice/preview", json=MARCH_BODY),
    Case("rates.empty_explain", f"GET /v1/rates/explain/{build_event_id(4)}"),
    Case("rag.empty_overview", "GET /v1/rag"),
    Case("rag.empty_segments", "GET /v1/rag/segments"),
    Case("rag.empty_answers", "GET /v1/rag/answers"),
    Case("rag.empty_advice", "GET /v1/rag/advice"),
    Case("rag.empty_calibration", "GET /v1/rag/calibration"),
    Case("rag.empty_settings", "GET /v1/rag/settings"),
    Case("alerts.empty_overview", "GET /v1/alerts"),
    Case("alerts.empty_history", "GET /v1/alerts/history"),
    Case("alerts.empty_test", "POST /v1/alerts/test"),
    Case("alerts.empty_backtest", "POST /v1/alerts/backtest", json=BACKTEST_PERIOD | {"rules": dataset.RULES}),
    Case("alerts.empty_backtest_without_rules", "POST /v1/alerts/backtest", json={}),
    Case("budgets.empty_list", "GET /v1/budgets"),
    Case("budgets.empty_state", "POST /v1/budgets/state", sort_body=mask_filter, json={}),
    Case("metrics.empty_scrape", "GET /metrics"),
    Case("statements.empty_list", "GET /v1/statements"),
    Case("statements.empty_month", "GET /v1/statements/2026-03"),
    Case("statements.empty_close", "POST /v1/statements/2026-03"),
    Case("bills.empty_list", "GET /v1/bills"),
    Case("bills.empty_reconciliation", "GET /v1/reconciliation"),
    Case("bills.empty_pull", "POST /v1/bills/pull?provider=openai&from=2026-03-10&to=2026-03-12"),
    Case("bills.empty_reconciliation_of_pull", "GET /v1/reconciliation"),
    Case("rates.update_preview", "POST /v1/rates/update/preview", sort_body=mask_hashes, json=build_update),
    Case("rates.update", "POST /v1/rates/update", sort_body=mask_hashes, json=build_update_confirmation),
    Case("rates.update_invalid", "POST /v1/rates/update/preview", json={"document": "<html>"}),
    # Nothing consumes this topic, so these cases cannot change the responses of others.
    Case("ingest.schema", "GET /v1/events/schema", None),
    Case("ingest.invalid_lines", "POST /v1/events", content=f"{dataset.DEAD_LETTER_PAYLOAD}\nnot JSON\n"),
    Case("ingest.dead_letter", "POST /v1/events?invalid=dead_letter", content="not JSON\n"),
    Case("ingest.unsupported_encoding", "POST /v1/events", content="{}", headers={"content-encoding": "br"}),
    Case("ingest.spans", "POST /v1/traces", json=dataset.build_otlp_request()),
    Case("ingest.spans_rejected", "POST /v1/traces", json=dataset.build_otlp_request(trace_id="")),
    Case("ingest.spans_protobuf", "POST /v1/traces", content=b"", headers={"content-type": "application/x-protobuf"}),
    Case("ingest.spans_unsupported_type", "POST /v1/traces", content="text"),
    Case("ingest.logs", "POST /v1/logs", json={"resourceLogs": []}),
    Case("ingest.metrics", "POST /v1/metrics", json={"resourceMetrics": []}),
    Case("ingest.spans_without_token", "POST /v1/traces", None, json={}),
]

POPULATED_LEDGER_STEPS = [
    insert_list_prices,
    Case("tokens.create_ingest", "POST /v1/tokens", json={"name": "ingest", "scope": "ingest"}),
    Case("tokens.create_reader", "POST /v1/tokens", json={"name": "reader", "scope": "read"}),
    Case("tokens.create_acme", "POST /v1/tokens", json={"name": "acme", "scope": "read", "tenant": "acme"}),
    Case("ingest.past_records", "POST /v1/events", "ingest", content=format_json_lines(dataset.build_past_records())),
    Case("rates.diff", "POST /v1/rates/diff", "reader", json=OWN_CARD),
    Case("rates.apply", "POST /v1/rates/apply", json=OWN_CARD | {"reason": "New contracts"}),
    Case("rates.apply_unchanged", "POST /v1/rates/apply", json=OWN_CARD | {"reason": "Again"}),
    Case(
        "ingest.current_events", "POST /v1/events", content=lambda _: format_json_lines(dataset.build_current_events())
    ),
    wait_for_worker,
    insert_pipeline_faults,
    start_rules,
    # Rates
    Case("rates.preview", "POST /v1/rates/reprice/preview", "reader", json=MARCH_BODY),
    Case("rates.reprice", "POST /v1/rates/reprice", json=build_confirmation),
    Case("rates.reprice_stale", "POST /v1/rates/reprice", json=build_confirmation),
    Case("rates.preview_unpriced", "POST /v1/rates/reprice/preview", json={"only_unpriced": True, "to": "2026-04"}),
    Case("rates.resume", "POST /v1/rates/resume"),
    Case("rates.list", "GET /v1/rates", "reader"),
    Case("rates.card", "GET /v1/rates/cards/current"),
    Case("rates.card_unknown", "GET /v1/rates/cards/unknown"),
    Case("rates.tariff_own", f"{TARIFF}?provider=openai&model=gpt-4o&tier=priority&at=2026-03-10"),
    Case("rates.tariff_discounted", f"{TARIFF}?provider=anthropic&model=claude"),
    Case("rates.tariff_unpriced", f"{TARIFF}?provider=openai&model=unlisted-model"),
    Case("rates.explain", f"GET /v1/rates/explain/{build_event_id(4)}"),
    Case("rates.explain_units_as_tenant", f"GET /v1/rates/explain/{build_event_id(2)}", "acme"),
    Case("rates.explain_estimated", f"GET /v1/rates/explain/{build_event_id(5)}"),
    Case("rates.explain_unpriced", f"GET /v1/rates/explain/{build_event_id(8)}"),
    Case("rates.explain_reported", f"GET /v1/rates/explain/{build_event_id(11)}"),
    Case("rates.explain_other_tenant", f"GET /v1/rates/explain/{build_event_id(5)}", "acme"),
    Case("rates.what_if_unpriced", "POST /v1/rates/what-if", json=MARCH_BODY | {"model": "unlisted-model"}),
    Case("rates.diff_changed", "POST /v1/rates/diff", json=CHANGED_CARD),
    Case("rates.diff_invalid", "POST /v1/rates/diff", json={"text": "[[rate]]"}),
    Case("rates.what_if_card", "POST /v1/rates/what-if", json=MARCH_BODY | CHANGED_CARD),
    Case(
        "rates.what_if_model_streamed",
        "POST /v1/rates/what-if",
        json=MARCH_BODY | {"provider": "anthropic", "model": "claude", "by": "model", "where": {"tenant": ["globex"]}},
        headers=NDJSON,
    ),
    # Usage
    Case("usage.total", "GET /v1/usage", "reader"),
    Case("usage.by_tenant", f"GET /v1/usage?group_by=tenant&{MARCH}"),
    Case("usage.by_time", f"GET /v1/usage?group_by=minute,hour,day,week,month&{MARCH}&limit=2"),
    Case("usage.by_tag", f"GET /v1/usage?group_by=tags.plan,status,usage_state&tenant=globex&{MARCH}"),
    Case("usage.comparison", "GET /v1/usage?group_by=feature&from=2026-03-11&to=2026-03-12&compare=1d&limit=2"),
    Case("usage.as_tenant", f"GET /v1/usage?group_by=tenant&{MARCH}", "acme"),
    Case("usage.unknown_filter", "GET /v1/usage?unknown=1"),
    Case("usage.invalid_limit", "GET /v1/usage?limit=0"),
    Case("usage.events", f"GET /v1/events?tenant=globex&{MARCH}"),
    Case("usage.feed", f"GET /v1/events?cursor=start&tenant=globex&{MARCH}&limit=2"),
    Case("usage.feed_of_another_ledger", f"GET /v1/events?cursor={Cursor('00000000', '', EARLIEST_TS).encode()}"),
    Case("usage.events_as_tenant", f"GET /v1/events?{MARCH}&limit=1", "acme"),
    Case("rag.put_settings", "PUT /v1/rag/settings", json={"text": dataset.RAG_SETTINGS}),
    Case("usage.trace", "GET /v1/traces/trace-1"),
    Case("usage.trace_incomplete_as_tenant", "GET /v1/traces/trace-2", "acme"),
    Case("usage.trace_indexing", "GET /v1/traces/index"),
    Case("usage.runs", f"GET /v1/runs?{MARCH}&limit=2"),
    Case("usage.runs_as_tenant", f"GET /v1/runs?{MARCH}&run_workflow=support&sort=calls&min_calls=2", "acme"),
    Case("usage.runs_invalid_unit", "GET /v1/runs?unit=trace"),
    Case("usage.run_findings", f"GET /v1/runs/findings?{MARCH}"),
    Case("export.csv", f"GET /v1/export?{MARCH}&feature=help&feature=search&feature="),
    Case("export.focus", f"GET /v1/export?format=focus&{MARCH}"),
    Case("export.parquet_as_tenant", f"GET /v1/export?format=parquet&{MARCH}", "acme"),
    Case("export.grouped", "GET /v1/export?group_by=tenant"),
    # RAG
    Case("rag.overview", f"GET /v1/rag?{MARCH}", "reader"),
    Case("rag.segments", f"GET /v1/rag/segments?group_by=tags.k&{MARCH}"),
    Case("rag.answers", f"GET /v1/rag/answers?group_by=tenant,k&workflow=support&{MARCH}"),
    Case("rag.answers_default_period", "GET /v1/rag/answers"),
    Case("rag.advice_as_tenant", f"GET /v1/rag/advice?{MARCH}", "acme"),
    Case("rag.calibration", f"GET /v1/rag/calibration?{MARCH}"),
    Case("rag.settings", "GET /v1/rag/settings"),
    Case("rag.put_invalid_settings", "PUT /v1/rag/settings", json={"text": "unknown = 1"}),
    # Alerts, budgets and operations
    wait_for_alerts,
    Case("alerts.overview", "GET /v1/alerts", "reader", sort_body=sort_active_alerts),
    Case("alerts.history", "GET /v1/alerts/history", sort_body=sort_alert_history),
    Case("alerts.backtest", "POST /v1/alerts/backtest", "reader", json=BACKTEST_PERIOD),
    Case("alerts.backtest_unknown_rule", "POST /v1/alerts/backtest", json={"name": "unknown"}),
    Case("budgets.list", "GET /v1/budgets"),
    Case("budgets.list_truncated", "GET /v1/budgets?limit=1"),
    Case("budgets.list_as_tenant", "GET /v1/budgets", "acme"),
    Case("budgets.state", "POST /v1/budgets/state", "ingest", sort_body=mask_filter, json=BUDGET_STATE_REQUEST),
    Case("metrics.scrape", "GET /metrics", "reader"),
    Case("alerts.test", "POST /v1/alerts/test?channel=hook"),
    Case("alerts.test_unknown_channel", "POST /v1/alerts/test?channel=unknown"),
    Case("alerts.silence", "POST /v1/alerts/silences", json=EXPIRY | {"labels": {"tenant": "unused"}}),
    Case("alerts.silence_unknown_rule", "POST /v1/alerts/silences", json=EXPIRY | {"rule": "unknown"}),
    Case(
        "alerts.acknowledge",
        "POST /v1/alerts/acknowledgements",
        json=lambda session: EXPIRY | {"alert_id": session.get_json("alerts.test")["alert_id"]},
    ),
    Case("alerts.acknowledge_unknown", "POST /v1/alerts/acknowledgements", json=EXPIRY | {"alert_id": "unknown"}),
    Case("alerts.silences", "GET /v1/alerts/silences", "reader"),
    Case(
        "alerts.end_silence",
        "POST /v1/alerts/silences/{silence_id}/end",
        url=lambda session: f"/v1/alerts/silences/{session.get_json('alerts.silence')['id']}/end",
        json={"reason": "Finished early"},
    ),
    Case("alerts.silence_history", "GET /v1/alerts/silences/history", "reader"),
    Case("operations.health", "GET /healthz", None),
    Case("operations.status", "GET /v1/status", "reader"),
    Case("operations.topic", "GET /v1/status/topic"),
    Case("operations.probe", f"GET /v1/probes/{build_event_id(306)}"),
    Case("operations.dead_letters", "GET /v1/dead-letters"),
    Case("operations.dead_letter", f"GET /v1/dead-letters/{0:016x}"),
    Case("operations.dead_letter_unknown", "GET /v1/dead-letters/unknown"),
    Case("operations.verify_plan", f"GET /v1/verify?{MARCH}"),
    Case("operations.verify", "POST /v1/verify", json={"hours": ["2026-03-10T12:00:00Z"]}),
    Case("operations.sql", "POST /v1/sql", "owner", json={"sql": "SELECT 1 AS a, 0.5 AS b, toDecimal64(1.5, 2) AS c"}),
    Case("operations.sql_with_format", "POST /v1/sql", "owner", json={"sql": "SELECT 1 FORMAT CSV"}),
    Case("operations.sql_over_tcp", "POST /v1/sql", json={"sql": "SELECT 1"}),
    # Bills and statements
    Case("bills.import_costs", "POST /v1/reconciliation?tolerance=2.50", files=build_upload(dataset.COST_BILL)),
    Case("bills.import_tokens", "POST /v1/reconciliation", files=build_upload(dataset.TOKEN_BILL, "tokens.csv")),
    Case("bills.import_without_file", "POST /v1/reconciliation"),
    Case("bills.reconciliation", f"GET /v1/reconciliation?{MARCH}", "reader"),
    Case("bills.list", "GET /v1/bills", "reader"),
    Case("bills.pull_without_key", "POST /v1/bills/pull"),
    Case("statements.preview", "POST /v1/statements/2026-03?preview=true"),
    Case("statements.close_with_blockers", "POST /v1/statements/2026-03"),
    Case("statements.close_with_stale_digest", "POST /v1/statements/2026-03?digest=0"),
    Case(
        "statements.close",
        "POST /v1/statements/2026-03?invoice=anthropic=1.10&credits=anthropic=0.10&tax=anthropic=0.20&reason=Reviewed"
        "&acknowledge=unpriced&acknowledge=missing_usage&acknowledge=dead_letters&acknowledge=dropped_events"
        "&acknowledge=unbilled_days&acknowledge=lost_records",
        files=build_upload(dataset.REVENUE, "revenue.csv"),
    ),
    Case("statements.close_with_other_invoice", "POST /v1/statements/2026-03?invoice=openai=1"),
    Case("bills.import_revised", "POST /v1/reconciliation?from=2026-03-10&to=2026-03-11", files=REVISED_BILL),
    Case(
        "operations.correct_dead_letter",
        f"PUT /v1/dead-letters/{0:016x}",
        content=json.dumps(build_event(400, tenant="globex")),
    ),
    Case("operations.replay", "POST /v1/dead-letters/replay", json={"all": True}),
    Case("operations.discard", "POST /v1/dead-letters/discard", json={"ids": [f"{1:016x}"]}),
    Case("operations.discard_without_ids", "POST /v1/dead-letters/discard", json={}),
    Case("bills.import_provisional", "POST /v1/reconciliation", files=build_current_bill),
    wait_for_worker,
    Case("statements.adjusted_month", "GET /v1/statements/2026-03", "reader"),
    Case("statements.list", "GET /v1/statements"),
    Case("bills.remove", "DELETE /v1/bills/bill-id", url=get_bill_url),
    Case("bills.restore_preview", "POST /v1/bills/bill-id/restore", url=get_restore_preview_url),
    Case("bills.restore_unknown", "POST /v1/bills/unknown/restore"),
    Case("bills.history", "GET /v1/bills/history", "reader"),
    Case("bills.remove_unknown", "DELETE /v1/bills/unknown"),
    insert_unaggregated_event,
    Case("operations.verify_differences", "POST /v1/verify", json={"hours": ["2026-01-05T08:00:00Z"]}),
    # Stored budgets. They have no thresholds, so they change no alert.
    Case("budgets.put", "PUT /v1/budgets", content=json.dumps(STORED_BUDGET)),
    Case("budgets.put_invalid", "PUT /v1/budgets", content=json.dumps(STORED_BUDGET | {"billing_day": 32})),
    Case("budgets.definitions", "GET /v1/budgets/definitions", "reader"),
    Case("budgets.remove", "DELETE /v1/budgets/acme%2Fweekly"),
    Case("budgets.remove_unknown", "DELETE /v1/budgets/unknown"),
    Case("budgets.history", "GET /v1/budgets/history", "reader"),
    # Corrections
    Case("corrections.retag_preview", "POST /v1/corrections/retag/preview", json=RETAG_BODY),
    Case("corrections.retag", "POST /v1/corrections/retag", json=build_retag_confirmation),
    Case("corrections.retag_stale", "POST /v1/corrections/retag", json=build_retag_confirmation),
    Case("corrections.erase_preview", "POST /v1/corrections/erase/preview", json=ERASURE_BODY),
    Case("corrections.erase", "POST /v1/corrections/erase", json=ERASURE_BODY | {"revision": 2, "reason": "Request"}),
    Case("corrections.resume", "POST /v1/corrections/resume"),
    Case("corrections.list", "GET /v1/corrections", "reader"),
    # Tokens
    Case("tokens.list", "GET /v1/tokens"),
    Case("tokens.current", "GET /v1/tokens/current", "acme"),
    Case("tokens.create_duplicate", "POST /v1/tokens", json={"name": "acme", "scope": "read"}),
    Case("tokens.missing", "GET /v1/usage", None),
    Case("tokens.invalid", "GET /v1/usage", "invalid"),
    Case("tokens.insufficient_scope", "GET /v1/tokens", "reader"),
    Case("tokens.tenant_on_shared_route", "GET /v1/status", "acme"),
    Case("tokens.revoke", "DELETE /v1/tokens/acme"),
    Case("tokens.revoke_unknown", "DELETE /v1/tokens/unknown"),
]

EMPTY_LEDGER_CASES = [step for step in EMPTY_LEDGER_STEPS if isinstance(step, Case)]
POPULATED_LEDGER_CASES = [step for step in POPULATED_LEDGER_STEPS if isinstance(step, Case)]
