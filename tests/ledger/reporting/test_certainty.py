from decimal import Decimal
from itertools import product

import pytest

from tokenbook_ledger.reporting.certainty import compute_change, compute_share

KNOWN_COSTS = [Decimal(cost) for cost in (0, 5, 100)]


def list_true_costs(known_cost, is_partial):
    return [known_cost + missing_cost for missing_cost in ((0, 1, 1000) if is_partial else (0,))]


def is_consistent(certainty, value, true_value):
    return {"exact": true_value == value, "at_least": true_value >= value, "at_most": true_value <= value}[certainty]


@pytest.mark.parametrize(
    ("current", "previous", "expected_text"),
    [
        ((5, False), (100, False), "-$95.00"),
        ((120, True), (100, False), "≥ +$20.00"),
        ((5, False), (100, True), "≤ -$95.00"),
        ((5, True), (100, False), "unknown"),
        ((0, True), (100, False), "unknown"),
        ((100, True), (100, False), "unknown"),
        ((120, False), (100, True), "unknown"),
        ((120, True), (100, True), "unknown"),
    ],
)
def test_a_change_is_a_bound_only_if_the_bound_determines_its_sign(current, previous, expected_text):
    change = compute_change(
        Decimal(current[0]), Decimal(previous[0]), is_current_partial=current[1], is_previous_partial=previous[1]
    )
    assert str(change) == expected_text


def test_a_changes_certainty_holds_for_any_missing_cost():
    certainties = set()
    for current, previous, *flags in product(KNOWN_COSTS, KNOWN_COSTS, (False, True), (False, True)):
        change = compute_change(current, previous, is_current_partial=flags[0], is_previous_partial=flags[1])
        certainties.add(change.certainty)
        if change.certainty != "unknown":
            for after, before in product(list_true_costs(current, flags[0]), list_true_costs(previous, flags[1])):
                assert is_consistent(change.certainty, change.usd, after - before)
                assert not previous or is_consistent(change.certainty, change.fraction, float(after / before - 1))
    assert len(certainties) == 4


def test_a_shares_certainty_holds_for_any_missing_cost():
    certainties = set()
    for part, rest, *flags in product(KNOWN_COSTS, KNOWN_COSTS, (False, True), (False, True)):
        share = compute_share(part, part + rest, is_part_partial=flags[0], is_rest_partial=flags[1])
        certainties.add(share.certainty)
        if share.certainty != "unknown" and share.fraction is not None:
            for true_part, true_rest in product(list_true_costs(part, flags[0]), list_true_costs(rest, flags[1])):
                assert is_consistent(share.certainty, share.fraction, float(true_part / (true_part + true_rest)))
    assert len(certainties) == 4
