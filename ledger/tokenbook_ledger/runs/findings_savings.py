"""Prices detections, so that no dollar is in two findings."""

from collections.abc import Mapping, Sequence
from decimal import ROUND_DOWN, Context, Decimal

import polars as pl

from tokenbook_ledger.frames import MONEY, to_money
from tokenbook_ledger.pricing.basis import UNPRICED
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.pricing.timeline import Timeline
from tokenbook_ledger.rag.simulation import replace_token_counts
from tokenbook_ledger.runs.findings_detection import Detection
from tokenbook_ledger.runs.findings_results import RunFinding

_FOUR_SIGNIFICANT_DIGITS = Context(prec=4, rounding=ROUND_DOWN)  # rounding up could exceed the run's cost


def estimate_cache_savings(
    detections: Sequence[Detection], frame: pl.DataFrame, timeline: Timeline
) -> dict[int, Decimal]:
    """Return the saving of each simulated call that has a price, by row index. A cache write's saving is negative.

    The saving is a share of the billed cost, which may be a cost that the provider reported.
    """
    calls = [call for detection in detections if detection.simulated for call in detection.calls]
    if not calls:
        return {}
    billed = frame[[call.row_index for call in calls]].with_columns(reported_cost_usd=pl.lit(None, MONEY))
    simulated = replace_token_counts(billed, [tokens for detection in detections for tokens in detection.simulated])
    cost = pl.when(~pl.col("price_basis").str.contains(UNPRICED, literal=True)).then("billed_cost_usd")
    before, after = (price_events(inputs, timeline).select(cost).to_series() for inputs in (billed, simulated))
    return {
        call.row_index: call.billed_cost_usd * (1 - new_cost / old_cost) if old_cost else Decimal(0)
        for call, old_cost, new_cost in zip(calls, before, after, strict=True)
        if old_cost is not None and new_cost is not None
    }


def build_findings(
    trace_id: str, detections: Sequence[Detection], cache_savings: Mapping[int, Decimal], *, is_truncated: bool
) -> list[RunFinding]:
    """`detections` has each `uncached_history` before any `fan_out`, whose calls are then priced as if cached."""
    findings = []
    counted_savings: dict[int, Decimal] = {}
    for detection in detections:
        calls = detection.calls
        is_partial = any(call.is_partial for call in calls)
        if detection.kind == "uncached_history":
            savings = {
                call.row_index: cache_savings[call.row_index] for call in calls if call.row_index in cache_savings
            }
            saving, is_partial = sum(savings.values(), Decimal(0)), is_partial or len(savings) < len(calls)
            if saving > 0:
                counted_savings |= savings
            elif not is_partial:
                continue  # caching would not be cheaper at this model's rates
        else:
            saving = sum((call.billed_cost_usd - counted_savings.get(call.row_index, 0) for call in calls), Decimal(0))
        is_unknown = is_partial and saving <= 0
        finding = RunFinding(
            kind=detection.kind,
            trace_id=trace_id,
            agent=detection.agent,
            tool=detection.tool,
            advice=detection.advice,
            because=detection.reason,
            evidence=detection.evidence,
            affected_calls=len(calls),
            estimated_saving_usd=None if is_unknown else _FOUR_SIGNIFICANT_DIGITS.plus(to_money(saving)),
            saving_is_partial=is_partial or is_truncated,
            saving_is_approximate=any(call.is_approximate for call in calls),
            first_ts=min(call.ts for call in calls),
        )
        findings.append(finding)
    return findings
