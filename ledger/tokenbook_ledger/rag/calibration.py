"""Compares the token counter with the input totals that providers reported for the same requests."""

from tokenbook_ledger.rag.results import CalibrationRow
from tokenbook_ledger.rag.sources import build_samples_sql
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads

MIN_CALLS = 10
MAX_STEADY_SPREAD = 0.1
_MAX_ROWS = 1000


@retry_stale_reads
def query_calibration(db: Database, query: UsageQuery) -> list[CalibrationRow]:
    """Measure the error by model. Scaling removes a constant error, but not one that varies between calls."""
    binder = QueryBinder(db, query.tenant)
    samples_sql = build_samples_sql(binder, query, "provider, model, prompt_profile, billed_input_tokens")
    sql = f"""SELECT provider, model, if(JSONExtractBool(prompt_profile, 'own_tokenizer'), 'own', 'default') AS counter,
            count() AS sampled_calls, sum(JSONExtractUInt(prompt_profile, 'counted') AS counted) AS counted_tokens,
            sum(billed_input_tokens) AS billed, quantilesExact(0.05, 0.5, 0.95)(counted / billed_input_tokens) AS ratios
        FROM ({samples_sql}) WHERE counted > 0 AND billed_input_tokens > 0
        GROUP BY provider, model, counter ORDER BY billed DESC, provider, model, counter LIMIT {_MAX_ROWS}"""
    rows = db.query_rows(sql, binder.params, QUERY_LIMITS)
    for row in rows:
        low, median, high = row.pop("ratios")
        spread = (high - low) / 2 / median
        verdict = "steady" if spread <= MAX_STEADY_SPREAD else "unsteady"
        row["verdict"] = verdict if row["sampled_calls"] >= MIN_CALLS else "too_few_calls"
        row.update(billed_input_tokens=row.pop("billed"), error=round(median - 1, 4), spread=round(spread, 4))
    return list(map(CalibrationRow.model_validate, rows))
