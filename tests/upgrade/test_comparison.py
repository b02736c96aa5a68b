import pytest

from tests.upgrade.comparison import MISSING, find_differences

RESPONSE = {"rows": [{"cost": "1.5"}], "partial_reasons": ["no price"], "active": [], "data_through": "2026-03-01"}


@pytest.mark.parametrize(
    ("change", "differences"),
    [
        ({"rows": [{"cost": "1.6"}]}, {".rows[0].cost": ("1.5", "1.6")}),
        ({"rows": [{}]}, {".rows[0].cost": ("1.5", MISSING)}),
        ({"rows": [{"cost": "1.5"}] * 2}, {".rows.length": (1, 2)}),
        ({"partial_reasons": ["no price", "offset gap"]}, {".partial_reasons.length": (1, 2)}),
        ({"active": [{"rule": "tokenbook-other"}]}, {".active.length": (0, 1)}),
        ({"active": [{"rule": "tokenbook-pipeline-stalled"}]}, {}),
        ({"rows": [{"cost": "1.5", "added": 1}], "partial_reasons": ["unpriced"], "data_through": None}, {}),
    ],
)
def test_only_changed_values_are_differences(change, differences):
    assert find_differences(RESPONSE, RESPONSE | change) == differences
