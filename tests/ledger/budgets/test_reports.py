from datetime import UTC, datetime
from operator import attrgetter

import pytest

from tests.ledger.alerts.harness import insert_bulk_events
from tests.ledger.budgets.builders import load_budgets, make_budget, store_budgets
from tokenbook_ledger.budgets.reports import BudgetFilter, BudgetOrder, query_budget_report, query_definitions
from tokenbook_ledger.periods import get_period_bounds


@pytest.mark.slow
def test_each_page_of_each_order_is_a_slice_of_all_rows(db):
    """Tenants 0 to 5 have spend. Tenants 3 to 8 have budgets of their own, and the others get the one with `*`."""
    store_budgets(db, *(make_budget(f"own-{index}", 20 - index, "month", tenant=index) for index in range(3, 9)))
    budgets = load_budgets(db, make_budget("each", 15, "month", tenant="*"))
    month_start = get_period_bounds("month", datetime.now(UTC))[0]
    insert_bulk_events(db, 6, month_start, tenant="toString(number)", billed_cost_usd="number + 1")
    all_rows = sorted(query_budget_report(db, budgets, BudgetFilter(), 100).rows, key=attrgetter("name", "tenant"))
    assert len(all_rows) == 9
    for column in ("name", "limit_usd", "used", "billed_cost_usd"):
        for is_descending in (False, True):
            expected = sorted(all_rows, key=attrgetter(column), reverse=is_descending)
            for offset in (1, 7):
                page = query_budget_report(db, budgets, BudgetFilter(), 2, offset, BudgetOrder(column, is_descending))
                assert (page.rows, page.row_count, page.truncated) == (expected[offset : offset + 2], 9, offset == 1)
    definitions = query_definitions(db, budgets, BudgetFilter(), 2, 1, BudgetOrder("limit_usd", is_descending=True))
    assert ([row.budget.name for row in definitions.rows], definitions.row_count) == (["own-4", "each"], 7)
