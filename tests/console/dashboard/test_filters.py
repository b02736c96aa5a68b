from decimal import Decimal

import pytest

from tokenbook_console.dashboard import filters
from tokenbook_console.terminal.output import format_dollars, format_lower_bound


@pytest.mark.parametrize(
    ("amount", "expected", "expected_lower_bound"),
    [
        ("0", "$0.00", "unknown"),
        ("0.5", "$0.50", "≥ $0.50"),
        ("0.123456", "$0.1235", "≥ $0.1235"),
        ("0.99996", "$1.00", "≥ $1.00"),
        ("2e-7", "$0.0000002", "≥ $0.0000002"),
        ("1234.565001", "$1,234.57", "≥ $1,234.57"),
    ],
)
def test_the_dashboard_and_the_cli_format_amounts_alike(amount, expected, expected_lower_bound):
    assert filters.format_usd(Decimal(amount)) == format_dollars(amount) == expected
    assert filters.format_cost(Decimal(amount), True) == format_lower_bound(amount, True) == expected_lower_bound


def test_signs_and_rates():
    amounts = map(Decimal, ("-0.004", "0", "12"))
    assert [filters.format_usd(amount, signed=True) for amount in amounts] == ["-$0.004", "$0.00", "+$12.00"]
    assert [filters.format_rate(Decimal(text)) for text in ("2", "0.075")] == ["$2.00", "$0.075"]


def test_percentages_are_not_rounded_to_0_or_100():
    assert [filters.format_percent(share) for share in (0, 0.00001, 0.99999, 1)] == ["0.0%", "<0.1%", "99.9%", "100.0%"]


def test_compact_numbers_use_the_next_suffix_after_rounding():
    assert [filters.format_compact(number) for number in (999, 12_340, 999_999)] == ["999", "12.3K", "1.0M"]
