"""The model rows of a FOCUS file, from any provider.

Usage and purchases are read at `EffectiveCost`. A prepayment therefore counts once, on the days of its usage.
"""

import re
from collections.abc import Iterator

import polars as pl

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.formats import aws, azure, google
from tokenbook_ledger.billing.bills.formats.layout import Layout, build_adjustment_line, build_line
from tokenbook_ledger.billing.bills.formats.meters import Meter, parse_meter
from tokenbook_ledger.billing.bills.lines import CLOUD_PROVIDERS, FEE, TOOL_CLASSES, BillLine
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.providers import normalize_provider_name

_DEFAULT_PATTERN = re.compile(r"generative ai|\btokens?\b|^(open ?ai|anthropic|open ?router)\b", re.IGNORECASE)
_CLOUD_BY_PLATFORM = frozendict(bedrock="aws", vertex="google", foundry="azure", azure="azure")


def _resolve_biller(row: Row) -> str:
    """A cloud's marketplace rows are attributed to that cloud. Any other issuer is a reseller, and is ignored."""
    provider, issuer = normalize_provider_name(row["provider"]), normalize_provider_name(row["issuer"])
    platforms = (_CLOUD_BY_PLATFORM.get(word, "") for word in re.findall(r"\w+", row["service"].lower()))
    return next((name for name in (issuer, provider, *platforms) if name in CLOUD_PROVIDERS), provider or issuer)


def _find_model_provider(row: Row) -> str:
    """Return the ledger's provider for a row of model calls, or an empty string for any other row."""
    biller = _resolve_biller(row)
    labels = " ".join(row[name] for name in ("service", "subcategory", "meter", "description", "unit"))
    match biller:
        case "aws":
            return aws.find_model_provider(labels, row["meter"])
        case "azure":
            is_model_row = azure.is_model_row(row["category"], f"{labels} {row['provider']} {row['publisher']}")
        case "google":
            is_model_row = google.is_model_row(labels)
        case _:
            is_model_row = bool(_DEFAULT_PATTERN.search(f"{biller} {labels}"))
    return biller if is_model_row else ""


def _parse_row_meter(provider: str, row: Row) -> Meter:
    arguments = row["meter"] or row["description"], row["quantity"], row["unit"]
    if provider == aws.CLAUDE_PLATFORM:
        return Meter(row["model"])
    if provider == "aws":
        meter = aws.parse_bedrock_meter(row["service"], *arguments)
    elif provider == "azure":
        meter = azure.parse_azure_meter(*arguments, row["description"])
    else:
        meter = parse_meter(*arguments)
        meter = meter._replace(model=meter.model or parse_meter(row["description"]).model)
    return meter._replace(model="" if meter.token_class in TOOL_CLASSES else row["model"] or meter.model)


def _parse_row(row: Row) -> Iterator[BillLine]:
    if row["basis"] == "metered":
        raise UserError("This is Tokenbook's own export of metered cost, not a provider's bill.")
    if row["cost"] is None or not (provider := _find_model_provider(row)):
        return
    cost = row["cost"] if row["effective_cost"] is None else row["effective_cost"]
    charge_type = row["charge_type"].lower()
    if charge_type in ("tax", "credit"):
        yield build_line(provider, row, charge=charge_type)
    elif charge_type == "adjustment":
        yield build_adjustment_line(provider, row)
    elif charge_type != "purchase" and row["commitment_status"].lower() != "unused":
        yield build_line(provider, row, cost_usd=cost, **_parse_row_meter(provider, row)._asdict())
    elif cost:
        yield build_line(provider, row, cost_usd=cost, model=row["description"], token_class=FEE)


def _fill_effective_cost(batch: pl.DataFrame) -> pl.DataFrame:
    """Use the billed cost where the effective cost is null, or is 0 on a row that is not a purchase."""
    if "effective_cost" not in batch.columns:
        return batch
    is_purchase = pl.col("charge_type").str.to_lowercase() == "purchase" if "charge_type" in batch.columns else False
    effective_cost = pl.when((pl.col("effective_cost") != 0) | is_purchase).then("effective_cost")
    return batch.with_columns(effective_cost=effective_cost.fill_null(pl.col("cost")))


def _get_service_name(row: Row) -> str:
    service: str = row["service"] or row["provider"]
    return f"{service} (prepayments minus prepaid usage)" if _find_model_provider(row) else service


_COLUMNS = ColumnSpec(
    "time cost provider",
    "ChargePeriodStart",
    labels={
        "provider": "ServiceProviderName ProviderName Provider InvoiceIssuerName",
        "issuer": "InvoiceIssuerName InvoiceIssuer",
        "publisher": "PublisherName x_PublisherName",
        "end": "ChargePeriodEnd",
        "billing_period": "BillingPeriodStart",
        "charge_class": "ChargeClass",
        "basis": "x_CostBasis",
        "service": "ServiceName",
        "category": "ServiceCategory",
        "subcategory": "ServiceSubcategory",
        "meter": "x_UsageType x_SkuMeterName SkuMeter",
        "description": "ChargeDescription",
        "model": "x_Model",
        "unit": "PricingUnit",
        "charge_type": "ChargeCategory",
        "commitment_status": "CommitmentDiscountStatus",
        "currency": "BillingCurrency",
        "project": "SubAccountName SubAccountId",
    },
    amounts={"cost": "BilledCost", "effective_cost": "EffectiveCost", "quantity": "PricingQuantity"},
    relevance_pattern="|".join(
        regex.pattern for regex in (aws.MODEL_PATTERN, azure.MODEL_PATTERN, google.MODEL_PATTERN, _DEFAULT_PATTERN)
    ),
    retained_labels=("currency", "provider", "issuer", "basis", "service"),
    prepare_batch=_fill_effective_cost,
)
LAYOUTS = (Layout("FOCUS file", _COLUMNS, _parse_row, allows_partial_days=True, get_service_name=_get_service_name),)
