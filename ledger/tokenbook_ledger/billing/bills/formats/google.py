"""The model rows of Google Cloud's billing export, saved from a BigQuery query."""

import re
from collections.abc import Iterator

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.formats.layout import Layout, build_adjustment_line, build_line
from tokenbook_ledger.billing.bills.formats.meters import parse_meter
from tokenbook_ledger.billing.bills.lines import BillLine

# A partner's model is billed under a service name of its own.
MODEL_PATTERN = re.compile(
    r"vertex|gemini|generative language|agent platform|claude|C7E2-9256-1C43|\b(in|out)put tokens?\b", re.IGNORECASE
)
_MODEL_CALL_PATTERN = re.compile(r"\btokens?\b|ground(ing|ed)|provisioned throughput", re.IGNORECASE)
# An unknown SKU of a model service is imported, so that it appears as a gap.
_INFRASTRUCTURE_PATTERN = re.compile(
    r"\b(training|pipelines?|vector search|matching engine|feature ?store|workbench|notebooks?|colab|tensorboard|automl"
    r"|metadata|gpus?|tpus?|v?cpus?|cores?|ram|disk|compute|memory|running in|(agent|reasoning) ?engine|rag engine"
    r"|vertex ai search|(code|cloud) assist|gemini enterprise(?! agent platform)|subscription)\b",
    re.IGNORECASE,
)


def is_model_row(labels: str) -> bool:
    """`labels` has the row's service and SKU."""
    is_infrastructure = _INFRASTRUCTURE_PATTERN.search(labels) and not _MODEL_CALL_PATTERN.search(labels)
    return bool(MODEL_PATTERN.search(labels)) and not is_infrastructure


def _parse_row(row: Row) -> Iterator[BillLine]:
    if row["cost"] is None or not is_model_row(f"{row['service']} {row['service_id']} {row['sku']}"):
        return
    charge_type = row["charge_type"].lower()
    if charge_type == "tax":
        yield build_line("google", row, charge="tax")
    elif row["credit_type"]:
        yield build_line("google", row, charge="credit")
    elif charge_type in ("", "regular", "usage"):
        # `usage.amount` counts single tokens, regardless of the unit's name.
        unit = "" if "char" in row["sku"].lower() else "count"
        meter = parse_meter(row["sku"], row["quantity"], unit)
        yield build_line("google", row, **meter._asdict())
    else:
        yield build_adjustment_line("google", row)
    if row["credits"]:
        yield build_line("google", row, charge="credit", cost_usd=row["credits"])


_COLUMNS = ColumnSpec(
    "time cost sku",
    "usage_start_time usage_start_date usage_date",
    labels={
        "end": "usage_end_time usage_end_date",
        "invoice_month": "invoice.month",
        "service": "service.description service",
        "service_id": "service.id",
        "sku": "sku.description sku",
        "charge_type": "cost_type",
        "credit_type": "credit_type",
        "currency": "currency",
        "project": "project.id project.name project",
    },
    amounts={
        "cost": "unrounded_cost cost",
        "credits": "credits credits.amount credit_amount total_credits",
        "quantity": "usage.amount",
    },
    relevance_pattern=MODEL_PATTERN.pattern,
    retained_labels=("currency", "service"),
)
LAYOUTS = (Layout("Google Cloud billing export", _COLUMNS, _parse_row, "google", allows_partial_days=True),)
