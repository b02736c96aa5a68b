"""Finds a larger k (number of retrieved chunks) that costs more and is not more accurate."""

from collections.abc import Iterator, Sequence
from math import hypot, sqrt

from tokenbook_ledger.rag.call_site_analysis import Finding
from tokenbook_ledger.rag.results import AnswerCostRow, LargerKEvidence

MIN_JUDGED_ANSWERS = 30
_MAX_NEGLIGIBLE_GAIN = 0.02
_Z_95 = 1.96


def check_k(by_k: Sequence[AnswerCostRow]) -> Iterator[tuple[AnswerCostRow, Finding]]:
    """Compare each k with the smallest k of the same workflow that is about as accurate."""
    rows = [row for row in by_k if row.judged_answers >= MIN_JUDGED_ANSWERS and not row.unpriced_calls]
    rows = sorted((row for row in rows if row["k"].isdecimal()), key=lambda row: int(row["k"]))
    for index, larger in enumerate(rows):
        for smaller in rows[:index]:
            if smaller.workflow == larger.workflow and (finding := _compare_k_rows(larger, smaller)):
                yield larger, finding
                break


def _compare_k_rows(larger: AnswerCostRow, smaller: AnswerCostRow) -> Finding | None:
    larger_share, smaller_share = larger.correct_share or 0.0, smaller.correct_share or 0.0
    saving, gain = larger.cost_per_answer_usd - smaller.cost_per_answer_usd, larger_share - smaller_share
    if saving <= 0 or round(gain, 4) > _MAX_NEGLIGIBLE_GAIN:
        return None
    max_gain_points = (gain + _Z_95 * hypot(_compute_standard_error(smaller), _compute_standard_error(larger))) * 100
    margin = f"at most {max_gain_points:.1f} percentage points" if max_gain_points >= 0.05 else "not"
    reason = (
        f"Accuracy was {larger_share:.0%} of {larger.judged_answers:,} answers with k={larger['k']}, and"
        f" {smaller_share:.0%} of {smaller.judged_answers:,} with k={smaller['k']}. With 95% confidence, the larger k"
        f" is {margin} more accurate, assuming comparable questions."
    )
    fields = {
        f"{prefix}_{name}": getattr(row, name)
        for prefix, row in (("larger", larger), ("smaller", smaller))
        for name in ("k", "judged_answers", "correct_share", "cost_per_answer_usd")
    }
    evidence = LargerKEvidence(**fields, largest_likely_gain_points=round(max_gain_points, 1))
    return Finding("larger_k", f"Retrieve {smaller['k']} chunks instead of {larger['k']}.", reason, evidence, saving)


def _compute_standard_error(row: AnswerCostRow) -> float:
    """Add one correct and one incorrect answer (Agresti-Caffo), so that the error is nonzero at 100% accuracy."""
    answer_count = row.judged_answers + 2
    share = (row.correct_answers + 1) / answer_count
    return sqrt(share * (1 - share) / answer_count)
