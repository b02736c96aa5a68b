"""The grouping, the comparison and the list of groups on the Explore page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Annotated

from fastapi import Depends, Request

from tokenbook_console.api.context import Db
from tokenbook_console.dashboard.listing import ListSpec, ListState
from tokenbook_console.dashboard.selection import RequestedSelection, Selection
from tokenbook_console.dashboard.selection_input import FilterParser, InputIssue, check_issues
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import Period, parse_duration
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS
from tokenbook_ledger.reporting.forecast import find_previous_period, query_first_hour
from tokenbook_ledger.reporting.group_order import COMPARISON_SORT_EXPRESSIONS, MEASURE_SORT_EXPRESSIONS, GroupOrder
from tokenbook_ledger.reporting.results import UsageReport, UsageRow
from tokenbook_ledger.reporting.usage import MAX_GROUP_BY_FIELDS, check_comparable, compare_usage, query_usage
from tokenbook_ledger.storage.database import Database

PREVIOUS_PERIOD = "previous"
_PAGE_SIZE = 100


@dataclass(frozen=True)
class Comparison:
    parameter: str
    """The value of `compare`: `PREVIOUS_PERIOD` or a duration."""
    period: Period
    shift: timedelta
    history_start: datetime | None
    """The ledger's first hour, if the previous period starts before it."""

    @property
    def previous_period(self) -> Period:
        return self.period.shift_back(self.shift)


@dataclass(frozen=True)
class Exploration:
    selection: Selection
    names: Sequence[str]
    comparison: Comparison | None
    issues: Sequence[InputIssue]

    @property
    def params(self) -> dict[str, str | None]:
        return {"group_by": ",".join(self.names), "compare": self.comparison.parameter if self.comparison else None}

    @property
    def periods(self) -> list[Period]:
        comparison = self.comparison
        return [comparison.period, comparison.previous_period] if comparison else [self.selection.query.period]

    @property
    def dimension_sort_keys(self) -> list[str]:
        """They are numbered, because a tag can have any name, also that of a measure."""
        return [f"field{index + 1}" for index in range(len(self.names))]

    def build_list_spec(self) -> ListSpec:
        """The default order is by descending time, or else by descending cost."""
        keys = self.dimension_sort_keys
        time_keys = (key for key, name in zip(keys, self.names, strict=True) if name in TIME_DIMENSIONS)
        sort_keys = [*keys, *MEASURE_SORT_EXPRESSIONS, *(COMPARISON_SORT_EXPRESSIONS if self.comparison else ())]
        return ListSpec("groups", "group", sort_keys, f"-{next(time_keys, 'cost')}", page_size=_PAGE_SIZE)

    def query_report(self, db: Database, state: ListState, *, all_rows: bool = False) -> UsageReport:
        keys = self.dimension_sort_keys
        sort_key = keys.index(state.sort_key) if state.sort_key in keys else state.sort_key
        order = GroupOrder(sort_key, state.is_descending, 0 if all_rows else state.offset)
        query = self.selection.build_query(*self.names, limit=None if all_rows else state.page_size)
        if not self.comparison:
            return query_usage(db, query, order)
        report = compare_usage(db, replace(query, period=self.comparison.period), self.comparison.shift, order)
        if not self.comparison.history_start:
            return report
        rows = list(map(_mark_previous_partial, report.rows))
        return report.model_copy(update={"rows": rows, "total": _mark_previous_partial(report.total)})


def _mark_previous_partial[Row: UsageRow](row: Row) -> Row:
    """Otherwise the time before the ledger's first event would look like growth."""
    row = row.model_copy(update={"previous_cost_is_partial": True})
    change = row.get_change()
    return row.model_copy(update={"change_certainty": change and change.certainty})


def _parse_exploration(request: Request, db: Db, selection: RequestedSelection) -> Exploration:
    names, issues = _parse_group_by(db, selection)
    comparison = None
    if text := request.query_params.get("compare", "").strip():
        try:
            comparison = _parse_comparison(db, selection, names, text)
        except UserError as error:
            issues.append(InputIssue(f"compare={text}", str(error)))
    check_issues(request, issues)
    return Exploration(selection, names, comparison, issues)


def _parse_group_by(db: Database, selection: Selection) -> tuple[list[str], list[InputIssue]]:
    parser, texts = FilterParser(db, selection.query.tenant), list(dict.fromkeys(selection.query.group_by))
    names, issues = [], []
    if extra_texts := texts[MAX_GROUP_BY_FIELDS:]:
        issues.append(InputIssue(f"group_by={','.join(extra_texts)}", f"The limit is {MAX_GROUP_BY_FIELDS} fields."))
    for text in texts[:MAX_GROUP_BY_FIELDS]:
        try:
            UsageRow.check_dimensions([name := parser.parse_field(text)])
        except UserError as error:
            issues.append(InputIssue(f"group_by={text}", str(error)))
            continue
        names.append(name)
        if name != text:
            issues.append(InputIssue(f"group_by={text}", f"Corrected to `group_by={name}`.", is_corrected=True))
    return list(dict.fromkeys(names)) or [selection.find_next_level() or "model"], issues


def _parse_comparison(db: Database, selection: Selection, names: Sequence[str], text: str) -> Comparison:
    check_comparable(selection.build_query(*names))
    period = selection.query.period
    if period.start >= selection.end:
        raise UserError("The period has not started.")
    if text == PREVIOUS_PERIOD:
        period, shift = find_previous_period(period.start, selection.end)
    else:
        shift = parse_duration(text, "`compare`")
    first_hour = query_first_hour(db)
    return Comparison(text, period, shift, first_hour if first_hour and period.start - shift < first_hour else None)


RequestedExploration = Annotated[Exploration, Depends(_parse_exploration)]
