"""The model rows of an AWS Cost and Usage Report, legacy or 2.0: Bedrock, and Claude Platform on AWS."""

import re
from collections.abc import Iterator
from decimal import Decimal

import polars as pl

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.formats.layout import Layout, build_line
from tokenbook_ledger.billing.bills.formats.meters import Meter, parse_meter
from tokenbook_ledger.billing.bills.lines import FEE, TOOL_CLASSES, ZERO, BillLine

CLAUDE_PLATFORM = "anthropic-aws"
MODEL_PATTERN = re.compile(r"bedrock|claude ?(platform|consumption)", re.IGNORECASE)
_INFRASTRUCTURE_PATTERN = re.compile(r"agent ?core|data[- ]?automation|knowledge[- ]?base|flows\b", re.IGNORECASE)
_EDITION_PATTERN = re.compile(r'([^"]+?) ?\((?:Amazon)? ?Bedrock Edition\)', re.IGNORECASE)
_REGION_PREFIX_PATTERN = re.compile(r"^(?:[A-Z]{2,4}\d?-)?(?:MP:(?:[A-Z]{2,4}\d?_)?)?")
# The `product` map as JSON, as Parquet's list of keys and values, and as Athena's `{key=value}`.
_PRODUCT_NAME_PATTERN = r'(?i)product_?name(?:"\s*(?::|,\s*"value"\s*:)\s*"([^"]*)|=([^,}]*))'


def find_model_provider(product: str, usage_type: str) -> str:
    """Return the ledger's provider for a row of model calls, or an empty string for any other row."""
    if not MODEL_PATTERN.search(product) or _INFRASTRUCTURE_PATTERN.search(f"{product} {usage_type}"):
        return ""
    return "aws" if "bedrock" in product.lower() else CLAUDE_PLATFORM


def parse_bedrock_meter(product: str, usage_type: str, quantity: Decimal | None, unit: str) -> Meter:
    """A Marketplace model is named in `product`, and an Amazon model in `usage_type`."""
    meter = parse_meter(_REGION_PREFIX_PATTERN.sub("", usage_type), quantity, unit)
    edition = _EDITION_PATTERN.search(product)
    return meter._replace(model=edition[1]) if edition and meter.token_class not in (FEE, *TOOL_CLASSES) else meter


def _prepare_batch(batch: pl.DataFrame) -> pl.DataFrame:
    """Reduce the `product` map to the product's name, and fill the net cost of the rows without a discount."""
    if "product" in batch.columns:
        product = pl.col("product")
        name = pl.coalesce(*(product.str.extract(_PRODUCT_NAME_PATTERN, group) for group in (1, 2)), pl.lit(""))
        batch = batch.with_columns(product=pl.when(product.str.contains(r"^[\[{]")).then(name).otherwise(product))
    return batch.with_columns(pl.col("net_cost").fill_null(pl.col("cost"))) if "net_cost" in batch.columns else batch


def _compute_net_cost(row: Row) -> Decimal:
    """Apply the discount columns. If a report has discount rows too, their net cost is 0, so none applies twice."""
    cost: Decimal = row["cost"] or ZERO
    net_cost: Decimal | None = row.get("net_cost")
    if net_cost is not None and net_cost != cost:
        return net_cost
    return cost - (row.get("discount") or ZERO).copy_sign(cost)


def _parse_row(row: Row) -> Iterator[BillLine]:
    provider = find_model_provider(f"{row['code']} {row['product']}", row["usage_type"])
    if row["cost"] is None or not provider:
        return
    line, charge_type = build_line(provider, row, cost_usd=_compute_net_cost(row)), row["charge_type"].lower()
    if charge_type == "tax":
        yield line._replace(charge="tax")
    elif charge_type in ("credit", "refund") or charge_type.endswith("discount"):
        yield line._replace(charge="credit")
    elif charge_type.endswith("fee"):
        yield line._replace(model=row["usage_type"], token_class=FEE)
    elif provider == CLAUDE_PLATFORM:
        yield line  # its one meter counts cents, for all models
    else:
        meter = parse_bedrock_meter(row["product"], row["usage_type"], row["quantity"], row["unit"])
        yield line._replace(**meter._asdict())


_COLUMNS = ColumnSpec(
    "time cost",
    "line_item_usage_start_date",
    labels={
        "end": "line_item_usage_end_date",
        "billing_period": "bill_billing_period_start_date",
        "charge_type": "line_item_line_item_type",
        "code": "line_item_product_code",
        "product": "product_product_name product_name product",
        "usage_type": "line_item_usage_type",
        "unit": "pricing_unit",
        "currency": "line_item_currency_code",
        "project": "line_item_usage_account_name line_item_usage_account_id",
    },
    amounts={
        "cost": "line_item_unblended_cost",
        "net_cost": "line_item_net_unblended_cost",
        "discount": "discount_total_discount",
        "quantity": "line_item_usage_amount",
    },
    relevance_pattern=MODEL_PATTERN.pattern,
    retained_labels=("currency", "code", "product", "charge_type"),
    prepare_batch=_prepare_batch,
)
LAYOUTS = (
    Layout(
        "AWS Cost and Usage Report",
        _COLUMNS,
        _parse_row,
        "aws",
        list_row_amounts=lambda row: [_compute_net_cost(row)],
        get_service_name=lambda row: row["product"] or row["code"],
    ),
)
