"""A small ledger with data for every page. One tenant has HTML markup in every field that holds user text."""

import io
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from tests.support.ledger import make_usage_event, store_raw_records, store_usage_events
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.operations import OperationRequest
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.statements import Confirmation, close_month
from tokenbook_ledger.billing.reconciliation.report import reconcile_files
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.storage.rule_sets import save_rules
from tokenbook_schemas.event import UsageEvent

SCRIPT_MARKUP = "<script>alert(1)</script>"
IMAGE_MARKUP = "\"'><img src=x onerror=alert(2)>"
SQL_METACHARACTERS = "'); DROP TABLE usage_raw; -- & %{x} #?"
RULES = '[[budget]]\nname = "each"\ntenant = "*"\nperiod = "month"\nlimit_usd = 0.001'


@dataclass
class SampleLedger:
    call: UsageEvent
    """The last of the tenant `SCRIPT_MARKUP`'s three attempts in one trace."""
    day: date
    """The date of most calls."""
    closed_month: str

    def list_page_paths(self):
        return [
            *("/", "/explore", "/explore?group_by=model,day&tenant=acme&since=7d"),
            *("/calls", f"/calls/{self.call.event_id}"),
            *("/trace?id=..", "/runs", "/rag", "/reconciliation", "/months", f"/months/{self.closed_month}"),
            f"/months/{self.day:%Y-%m}",
            *("/alerts", "/budgets", "/budgets/edit", "/rates", "/pipeline"),
            *("/rates/price?provider=openai&model=gpt-4o", "/rates/reprice", "/rates/revisions/1", "/audit"),
        ]


def build_bill_csv(day, cost, model="gpt-4o"):
    return f"date,provider,model,cost\n{day},openai,{model},{cost}\n".encode()


def populate_ledger(db):
    now = datetime.now(UTC)
    noon = (now - timedelta(days=3)).replace(hour=12, minute=0)
    closed_time = noon - timedelta(days=70)
    markup_labels = {
        "tenant": SCRIPT_MARKUP,
        "feature": IMAGE_MARKUP,
        "workflow": IMAGE_MARKUP,
        "trace_id": "..",
        "tags": {SCRIPT_MARKUP: IMAGE_MARKUP, "agent": IMAGE_MARKUP * 10, "session_id": SCRIPT_MARKUP},
    }
    call = make_usage_event(
        **markup_labels,
        step=SQL_METACHARACTERS,
        ts=noon + timedelta(seconds=2),
        attempt=2,
        billed_input_tokens=8_000_000,
    )
    acme = {"tenant": "acme", "feature": "help", "step": "generate"}
    events = [
        make_usage_event(**markup_labels, step="embed", ts=noon, model=IMAGE_MARKUP, latency_ms=80),
        make_usage_event(
            **markup_labels,
            step=SQL_METACHARACTERS,
            ts=noon + timedelta(seconds=1),
            status="error",
            http_status=429,
            usage_state="missing",
        ),
        call,
        make_usage_event(tenant=SCRIPT_MARKUP, ts=now),
        make_usage_event(**acme, ts=now),
        make_usage_event(**acme, ts=noon, trace_id="..", billed_input_tokens=3_000_001),
        make_usage_event(**acme, ts=noon, status="cancelled", usage_state="missing", estimated_input_tokens=500_000),
        make_usage_event(**acme, ts=noon - timedelta(days=40), billed_input_tokens=1_000_000),
        make_usage_event(tenant="=1+1", feature="<main>", ts=noon),
        make_usage_event(ts=noon, service=IMAGE_MARKUP),
        *(
            make_usage_event(tenant=tenant, ts=closed_time, billed_input_tokens=400_000)
            for tenant in ("acme", SCRIPT_MARKUP)
        ),
    ]
    store_usage_events(db, events)
    store_raw_records(db, [SCRIPT_MARKUP.encode()], len(events))
    reconcile_files(
        db, [Upload("old.csv", io.BytesIO(build_bill_csv(closed_time.date(), "2.50")))], OperationRequest(IMAGE_MARKUP)
    )
    month = DateRange.parse_month(f"{closed_time:%Y-%m}")
    close_month(db, month, IMAGE_MARKUP, InvoiceOverrides(), confirmation=Confirmation(["dead_letters"], SCRIPT_MARKUP))
    save_rules(db, parse_rules(RULES, "rules"))
    return SampleLedger(call, noon.date(), f"{closed_time:%Y-%m}")
