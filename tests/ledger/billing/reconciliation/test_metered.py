from decimal import Decimal

import polars as pl
import pytest

from tests.support.ledger import DEFAULT_COST, DEFAULT_TIMESTAMP, make_usage_event, seal_rollups, store_usage_events
from tokenbook_ledger.billing.bills import lines
from tokenbook_ledger.billing.reconciliation.metered import query_metered_groups
from tokenbook_ledger.errors import Unavailable
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.storage.database import DATABASE_ERRORS
from tokenbook_ledger.storage.events import insert_events, invalidate_minutes, read_events

TIERED_CARD = """
[[rate]]
provider = "openai"
model = "in-house"
input_mtok = 1
output_mtok = 2

[[rate]]
provider = "openai"
model = "in-house"
above_input_tokens = 5000
input_mtok = 10
output_mtok = 20
"""


def query_class_costs(db):
    groups = query_metered_groups(db, {"openai"}, DateRange.parse_month("2026-03"), by_hour=False)
    return [dict(group.costs) for group in sorted(groups, key=lambda group: group.cost_usd)]


def test_a_sealed_hour_is_split_at_a_prompt_size_of_the_users_own_card(cli, db, tmp_path):
    card = tmp_path / "card.toml"
    card.write_text(TIERED_CARD)
    store_usage_events(db, [make_usage_event(model="in-house", billed_input_tokens=size) for size in (5000, 6000)])
    assert cli("rates", "apply", card, "--reason", "a tier").exit_code == 0
    assert cli("rates", "reprice", "--unpriced", "--yes", "--reason", "a tier").exit_code == 0
    seal_rollups(db, "tariff_hours")
    assert query_class_costs(db) == [
        {lines.INPUT: Decimal("0.005"), lines.OUTPUT: Decimal("0.0002")},
        {lines.INPUT: Decimal("0.06"), lines.OUTPUT: Decimal("0.002")},
    ]


def test_fractional_units_are_sealed_with_their_decimal_values(db):
    quantities = (2.3, 0.1, 0.30000000000000004, 1e-7, 5e-324, 1e12)
    store_usage_events(db, [make_usage_event(billed_units={"seconds": quantity}) for quantity in quantities])
    seal_rollups(db, "tariff_hours")
    sql = "SELECT sum(units['seconds']) FROM tariff_hours_sealed WHERE is_row"
    assert db.query_value(sql) == Decimal("1000000000002.7000001")


@pytest.fixture
def unfinished_retag(db):
    """The event has moved to a new account, and the seal of its hour is not yet invalidated."""
    store_usage_events(db, [make_usage_event()])
    seal_rollups(db, "model_hours")
    insert_events(db, read_events(db, "true").with_columns(account=pl.lit("new")))


@pytest.mark.usefixtures("unfinished_retag")
def test_the_query_fails_instead_of_omitting_spend_that_has_no_biller(db):
    with pytest.raises(Unavailable, match="a write is unfinished"):
        query_class_costs(db)


@pytest.mark.usefixtures("unfinished_retag")
def test_the_query_is_repeated_if_a_write_finishes_after_its_first_attempt(db, monkeypatch):
    query_rows = db.query_rows

    def finish_write_on_error(*args):
        try:
            return query_rows(*args)
        except DATABASE_ERRORS:
            invalidate_minutes(db, [DEFAULT_TIMESTAMP])
            raise

    monkeypatch.setattr(db, "query_rows", finish_write_on_error)
    assert [sum(costs.values()) for costs in query_class_costs(db)] == [DEFAULT_COST]
