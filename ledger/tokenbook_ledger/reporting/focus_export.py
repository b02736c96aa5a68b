"""Metered cost in the columns of FOCUS 1.2. The export is not conformant, because Tokenbook issues no invoice."""

import polars as pl

from tokenbook_ledger.reporting.completeness import IngestionGaps
from tokenbook_ledger.reporting.refusals import HAS_USAGE_SQL
from tokenbook_ledger.reporting.visibility import list_visible_fields
from tokenbook_ledger.storage.measures import MEASURES

_TIMESTAMP_SQL_TEMPLATE = "formatDateTime({}, '%FT%TZ')"
_COLUMNS = {
    **dict.fromkeys(("BilledCost", "EffectiveCost", "ListCost", "ContractedCost"), "cost"),
    "BillingAccountId": "if(account = '', provider, account)",
    "BillingAccountName": "account",
    "BillingCurrency": "'USD'",
    "BillingPeriodStart": _TIMESTAMP_SQL_TEMPLATE.format("toDateTime(toStartOfMonth(day))"),
    "BillingPeriodEnd": _TIMESTAMP_SQL_TEMPLATE.format("toDateTime(toStartOfMonth(day)) + INTERVAL 1 MONTH"),
    "ChargePeriodStart": _TIMESTAMP_SQL_TEMPLATE.format("day"),
    "ChargePeriodEnd": _TIMESTAMP_SQL_TEMPLATE.format("day + INTERVAL 1 DAY"),
    "ChargeCategory": "'Usage'",
    "ChargeClass": "''",
    "ChargeDescription": "concat(if(model = '', category, model), if(tokens > 0, ' tokens', ' requests'))",
    "ChargeFrequency": "'Usage-Based'",
    "ConsumedQuantity": "toDecimal128(if(tokens > 0, tokens, toInt64(requests)), 1)",
    "ConsumedUnit": "if(tokens > 0, 'Tokens', 'Requests')",
    "PricingQuantity": "if(tokens > 0, toDecimal128(tokens, 6) / 1000000, toDecimal128(requests, 6))",
    "PricingUnit": "if(tokens > 0, '1000000 Tokens', 'Requests')",
    **dict.fromkeys(("InvoiceIssuerName", "ProviderName", "PublisherName", "ServiceProviderName"), "provider"),
    **dict.fromkeys(("HostProviderName", "ServiceName"), "provider"),
    "ServiceCategory": "'AI and Machine Learning'",
    "ServiceSubcategory": "if(model = '', 'Other (AI and Machine Learning)', 'Generative AI')",
    "SkuId": "if(model = '', category, model)",
    "Tags": "toJSONString(mapFilter((k, v) -> v != '', map('tenant', toString(tenant), 'feature', toString(feature))))",
    "x_CostBasis": "'metered'",
    "x_CostIsPartial": "CAST(gaps > 0, 'Bool')",
    **{f"x_{name.title()}": name for name in ("tenant", "feature", "category", "model", "requests")},
    **{f"x_{name.title().replace('_', '')}Tokens": name for name in ("input", "cache_read", "cache_write", "output")},
}
_GROUP_FIELDS = ("provider", "account", "category", "model", "tenant", "feature")
_GROUP_COLUMNS = ", ".join(_GROUP_FIELDS)


def build_focus_source_columns(tenant: str | None) -> str:
    """A field that is hidden from `tenant` is empty, so it does not split rows either."""
    visible = list_visible_fields(_GROUP_FIELDS, tenant)
    return ", ".join(["hour", *(name if name in visible else f"'' AS {name}" for name in _GROUP_FIELDS), *MEASURES])


def build_focus_select(source: str) -> str:
    """`source` is a query that selects the columns of `build_focus_source_columns`."""
    return f"""
        SELECT {", ".join(f"{value} AS {name}" for name, value in _COLUMNS.items())} FROM (
            SELECT toStartOfDay(hour) AS day, {_GROUP_COLUMNS}, sum(billed_cost_usd) AS cost, sum(calls) AS requests,
                sum(billed_input_tokens) AS input, sum(billed_cache_read_tokens) AS cache_read,
                sum(billed_cache_write_tokens) AS cache_write, sum(billed_output_tokens) AS output,
                input + output AS tokens, sum(unpriced_calls + missing_usage_calls + partial_usage_calls) AS gaps
            FROM ({source}) WHERE {HAS_USAGE_SQL} GROUP BY day, {_GROUP_COLUMNS}
        ) ORDER BY day, {_GROUP_COLUMNS}"""


def mark_partial_rows(rows: pl.DataFrame, gaps: IngestionGaps) -> pl.DataFrame:
    """Mark as partial each row to which a record that the ledger lacks may belong."""
    is_affected = pl.Series([gaps.has_gaps_for_tenant(tenant) for tenant in rows["x_Tenant"]], dtype=pl.Boolean)
    return rows.with_columns(pl.col("x_CostIsPartial") | is_affected)
