"""A ledger with long names, markup and large amounts, and with rows for each section of each page."""

import io
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from tests.console.dashboard.sample_ledger import IMAGE_MARKUP, SampleLedger, build_bill_csv
from tests.ledger.alerts.harness import EvaluatorHarness
from tests.ledger.runs.run_shapes import Run
from tests.support.console import ADMIN_TOKEN
from tests.support.ledger import make_usage_event, store_raw_records, store_usage_events
from tokenbook_console.demo.history_records import HistoryGenerator
from tokenbook_ledger.access.tokens import TokenStore
from tokenbook_ledger.alerts.silence_requests import AcknowledgementRequest
from tokenbook_ledger.alerts.silences import acknowledge_alert
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.operations import OperationRequest
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.statements import Confirmation, close_month
from tokenbook_ledger.billing.reconciliation.report import reconcile_files
from tokenbook_ledger.periods import DAY, DateRange, to_utc_midnight

UUID_TENANTS = ("3f2b8c1e-7a4d-4e9b-b6c0-5d1e8f7a2c41", "3f2b8c1e-7a4d-4e9b-b6c0-5d1e8f7a2c42")
LONG_TENANTS = tuple(IMAGE_MARKUP + "W" * 300 + suffix for suffix in ("_east", "_west"))
LONG_NAME = "customer_support_escalation_summarizer_for_enterprise_accounts"
MARKUP_NAME = f"{IMAGE_MARKUP}`\N{RIGHT-TO-LEFT OVERRIDE}{LONG_NAME}"
LARGE_COST = Decimal("12345678.91")
_DEMO_RECORD_COUNT = 600
_RULES = f"""
[[budget]]
name = "{LONG_NAME}"
tenant = "*"
period = "month"
limit_usd = 1234567.89

[[rule]]
name = "{LONG_NAME}_rule"
measure = "billed_cost_usd"
window = "7d"
group_by = ["tenant", "feature"]
above = 1234567.89
"""


def _generate_demo_records(now):
    """The demo's traffic has the prompt profiles that the RAG page needs."""
    for record in HistoryGenerator(now).generate_day(to_utc_midnight(now.date()) - 2 * DAY)[:_DEMO_RECORD_COUNT]:
        labels = {name: f"{LONG_NAME}_{record[name]}" for name in ("feature", "workflow") if name in record}
        yield json.dumps(record | labels, default=str).encode()


def populate_long_name_ledger(db, directory):
    now = datetime.now(UTC)
    recent_time, closed_time = now - 3 * DAY, now - 73 * DAY
    labels = {"feature": LONG_NAME} | dict.fromkeys(("step", "workflow", "user_id", "service"), MARKUP_NAME)
    tags = dict.fromkeys(("agent", "session_id"), MARKUP_NAME) | {MARKUP_NAME: MARKUP_NAME}
    events = [
        make_usage_event(
            **labels, tenant=tenant, tags=tags, ts=timestamp, reported_cost_usd=LARGE_COST * (index + 1) * factor
        )
        for index, tenant in enumerate((*UUID_TENANTS, *LONG_TENANTS))
        for timestamp, factor in (
            (now - timedelta(minutes=1), 1),
            (recent_time, 2),
            (now - 40 * DAY, 1),
            (closed_time, 1),
        )
    ]
    run = Run(LONG_NAME, recent_time, **labels, tenant=UUID_TENANTS[0])
    run.add_calls([987_654_321_000], tags).add_tool_loop(6, LONG_TENANTS[0], LONG_NAME, reported_cost_usd=LARGE_COST)
    run.add_conversation(5, {"call_path": "a/" * 12 + LONG_NAME}, first=10**10, growth=10**10)
    run.add_calls([1000], model=LONG_NAME, attempt=2).add_calls([1000], model=MARKUP_NAME, feature=MARKUP_NAME)
    run.add_calls([0], status="cancelled", usage_state="missing", estimated_input_tokens=9 * 10**11)
    store_usage_events(db, events + run.events)
    store_raw_records(db, [*_generate_demo_records(now), LONG_TENANTS[0].encode()], len(events + run.events))

    for timestamp in (closed_time, recent_time):
        bill = io.BytesIO(build_bill_csv(timestamp.date(), LARGE_COST * 31))
        reconcile_files(db, [Upload(f"{LONG_NAME}.csv", bill)], OperationRequest(MARKUP_NAME))
    month = DateRange.parse_month(f"{closed_time:%Y-%m}")
    close_month(db, month, LONG_NAME, InvoiceOverrides(), confirmation=Confirmation(["dead_letters"], MARKUP_NAME))
    alert, *_ = EvaluatorHarness(db, directory, _RULES, now).run_step()
    acknowledge_alert(db, AcknowledgementRequest(alert_id=alert.alert_id, duration="1d", reason=MARKUP_NAME), LONG_NAME)
    TokenStore(db, ADMIN_TOKEN).create_token(LONG_NAME, "read", LONG_TENANTS[0], LONG_NAME)
    return SampleLedger(run.events[0], recent_time.date(), f"{closed_time:%Y-%m}")
