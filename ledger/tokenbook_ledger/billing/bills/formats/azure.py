"""The model rows of an Azure Cost Management export."""

import re
from collections.abc import Iterator
from decimal import Decimal

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.formats.layout import Layout, build_adjustment_line, build_line
from tokenbook_ledger.billing.bills.formats.meters import Meter, parse_meter
from tokenbook_ledger.billing.bills.lines import FEE, TOKEN_CLASSES, BillLine

_MODEL_SERVICE_PATTERN = re.compile(r"open ?ai|foundry models|claude|anthropic", re.IGNORECASE)
MODEL_PATTERN = re.compile(
    rf"{_MODEL_SERVICE_PATTERN.pattern}|\b(gpt|tokens|grounding|cohere|mistral|llama|deepseek|grok|ai21)\b",
    re.IGNORECASE,
)
_AI_CATEGORY_PATTERN = re.compile(
    r"\bai\b|open ?ai|machine learning|cognitive|foundry|\bbing\b|saas|marketplace|^(unassigned|other)?$", re.IGNORECASE
)
_VENDOR_PATTERN = re.compile(r"Azure (deepseek|grok|kimi|llama|phi|qwen) Models", re.IGNORECASE)


def is_model_row(category: str, labels: str) -> bool:
    """Other services count tokens too, or sell machine images of a model, so most keywords need an AI `category`."""
    if _MODEL_SERVICE_PATTERN.search(labels):
        return True
    return bool(MODEL_PATTERN.search(labels) and _AI_CATEGORY_PATTERN.search(category))


def parse_azure_meter(name: str, quantity: Decimal | None, unit: str, product: str = "") -> Meter:
    """Complete the model from `product`, for meters such as `5.4 opt Gl 1M Tokens` and for Marketplace rows."""
    meter = parse_meter(name, quantity, unit)
    if meter.token_class not in ("", *TOKEN_CLASSES):
        return meter
    if not name or re.search(r"paygo|\bccu\b|consumption unit", name, re.IGNORECASE):
        # A Marketplace offer names a versioned model, or else has one meter for all of its models.
        offer = product.partition(" - ")[0]
        return meter._replace(model=offer if re.search(r"\d", offer) else "")
    if vendor := _VENDOR_PATTERN.search(product):
        prefix = vendor[1].lower()
        return meter if prefix in name.lower() else meter._replace(model=f"{prefix}-{meter.model}")
    return meter._replace(model=f"gpt-{meter.model}") if re.match(r"\d", meter.model) else meter


def _parse_row(row: Row) -> Iterator[BillLine]:
    labels = " ".join(row[name] for name in ("category", "family", "meter", "product", "publisher", "plan"))
    if row["cost"] is None or not is_model_row(row["category"], labels):
        return
    charge_type = row["charge_type"].lower()
    meter_name = "" if row["meter"].lower() == "unassigned" else row["meter"]
    product = row["product"] or row["family"] or row["plan"]
    if charge_type == "refund":
        yield build_line("azure", row, charge="credit")
    elif charge_type == "roundingadjustment":
        yield build_adjustment_line("azure", row)
    elif charge_type == "tax":
        yield build_line("azure", row, charge="tax")
    elif charge_type in ("purchase", "unusedreservation", "unusedsavingsplan"):
        yield build_line("azure", row, model=meter_name or product, token_class=FEE)
    else:
        yield build_line("azure", row, **parse_azure_meter(meter_name, row["quantity"], row["unit"], product)._asdict())


def _get_service_name(row: Row) -> str:
    """The meter columns of purchases and Marketplace rows are blank or `Unassigned`."""
    names = (row[name] for name in ("category", "publisher", "charge_type"))
    return next((name for name in names if name.lower() not in ("", "unassigned")), "")


_COLUMNS = ColumnSpec(
    "time cost meter",
    "Date UsageDateTime UsageDate",
    labels={
        "billing_period": "BillingPeriodStartDate",
        "category": "MeterCategory ServiceName",
        "family": "MeterSubCategory",
        "meter": "MeterName Meter",
        "product": "ProductName Product",
        "publisher": "PublisherName",
        "plan": "PlanName ProductOrderName",
        "unit": "UnitOfMeasure",
        "charge_type": "ChargeType",
        "currency": "BillingCurrency BillingCurrencyCode Currency",
        "project": "SubscriptionName SubscriptionId SubscriptionGuid",
        "key": "ResourceGroup ResourceGroupName",
    },
    amounts={"cost": "CostInBillingCurrency Cost PreTaxCost CostInUsd CostUSD", "quantity": "Quantity UsageQuantity"},
    month_first=True,
    relevance_pattern=MODEL_PATTERN.pattern,
    retained_labels=("currency", "category", "publisher", "charge_type"),
)
LAYOUTS = (Layout("Azure cost export", _COLUMNS, _parse_row, "azure", get_service_name=_get_service_name),)
