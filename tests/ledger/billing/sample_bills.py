"""Synthetic bills, built from the providers' documented columns."""

import csv
import io
from datetime import UTC, datetime
from decimal import Decimal

from tests.support.ledger import make_usage_event
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.merging import merge_bills
from tokenbook_ledger.billing.bills.operations import OperationRequest, plan_import, save_import
from tokenbook_ledger.billing.bills.options import ReadOptions
from tokenbook_ledger.billing.bills.reader import read_bill
from tokenbook_ledger.billing.reconciliation.report import reconcile_files
from tokenbook_ledger.periods import DateFilter

OPENAI_COST_HEADER = (
    "start_time,end_time,amount_value,amount_currency,quantity,quantity_unit,line_item,api_key_id,project_id"
)
ANTHROPIC_COST_HEADER = "usage_date_utc,model,workspace,api_key,usage_type,token_type,cost_usd,cost_type"
ANTHROPIC_TOKENS_HEADER = (
    "usage_date_utc,model_version,usage_input_tokens_no_cache,usage_input_tokens_cache_read,usage_output_tokens"
)


def make_timestamp(day, hour=12, minute=0, month=3):
    return datetime(2026, month, day, hour, minute, tzinfo=UTC)


def to_unix_seconds(day):
    return int(make_timestamp(day, 0).timestamp())


def build_csv(header, rows):
    output = io.StringIO()
    csv.writer(output).writerows([header.split(","), *rows])
    return output.getvalue()


def build_sheet(*rows):
    """Each row is (day of March 2026, cost) or (day, cost, model)."""
    lines = [[f"2026-03-{day:02}", "openai", model[0] if model else "gpt-4o", cost] for day, cost, *model in rows]
    return build_csv("date,provider,model,cost", lines)


def build_openai_row(day, item, cost, tokens="", key="", project=""):
    start = to_unix_seconds(day)
    return [start, start + 86400, cost, "usd", tokens, "tokens" if tokens else "", item, key, project]


def make_upload(content, name="bill.csv"):
    return Upload(name, io.BytesIO(content.encode() if isinstance(content, str) else content))


def parse_bill(content, name="bill.csv", date_filter=None, **options):
    return read_bill(make_upload(content, name), ReadOptions.parse(date_filter or DateFilter(), **options))


def run_reconciliation(db, *contents, start=None, end=None, account="", preview=False, **options):
    uploads = [content if isinstance(content, Upload) else make_upload(content) for content in contents]
    read_options = ReadOptions(DateFilter.parse(start, end), account)
    report = reconcile_files(db, uploads, OperationRequest("test", preview=preview), read_options, **options)
    if report.gap_usd is not None:
        assert sum(cause.usd or 0 for cause in report.causes) == report.gap_usd
    assert all(cause.detail and cause.next_step for cause in report.causes)
    return report


def import_bill(db, *contents, account=""):
    """Store the files without comparing them, which is much faster than `run_reconciliation`."""
    bills = [read_bill(make_upload(content), ReadOptions(account=account)) for content in contents]
    return save_import(db, plan_import(db, merge_bills(bills, DateFilter())), OperationRequest("test"))


def get_cause_amounts(report, unit="usd"):
    return {(cause.cause, cause.model): getattr(cause, unit) for cause in report.causes}


def build_usage_for_cost(usd):
    """Return the token fields of a gpt-4o call that costs `usd`."""
    return {"billed_input_tokens": 0, "billed_output_tokens": int(Decimal(usd) * 100_000)}


def make_call(day, usd, **fields):
    """Return a gpt-4o event at noon on `day` of March 2026 that costs `usd`."""
    return make_usage_event(ts=make_timestamp(day), **build_usage_for_cost(usd), **fields)
