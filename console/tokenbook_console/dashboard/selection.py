"""The period and filters in a page's URL, and links that preserve them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import Depends, Request

from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.api.usage import RESERVED_PARAMETERS, split_group_by
from tokenbook_console.dashboard.case_suggestions import CaseSuggestion, query_case_suggestions
from tokenbook_console.dashboard.filters import format_date, format_date_range, format_period_params, format_timestamp
from tokenbook_console.dashboard.listing import ListState, is_list_parameter
from tokenbook_console.dashboard.selection_input import (
    DEFAULT_PERIOD,
    FilterParser,
    InputIssue,
    check_issues,
    parse_period_params,
)
from tokenbook_console.dashboard.selection_input import PERIOD_PARAMETERS as PERIOD_PARAMETERS
from tokenbook_ledger.periods import MAX_TIMESTAMP, MIN_TIMESTAMP, Period
from tokenbook_ledger.reporting.dimensions import DIMENSION_NAMES, TIME_DIMENSIONS
from tokenbook_ledger.reporting.filters import COST_GAP, COST_GAP_MEASURES, build_filter_key
from tokenbook_ledger.reporting.results import UsageRow
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.reporting.visibility import list_visible_fields
from tokenbook_ledger.results import GroupedRow
from tokenbook_ledger.runs.constants import LABEL_FILTERS, OPTION_NAMES

_DRILL_DOWN_LEVELS = ("tenant", "feature", "step", "prompt_version")
_FILTER_FIELDS = tuple(dict.fromkeys(["tenant", "feature", "model", "user_id", "status", COST_GAP, *DIMENSION_NAMES]))


def build_link(path: str, params: Mapping[str, object]) -> str:
    query = urlencode({name: value for name, value in params.items() if value is not None}, doseq=True)
    return f"{path}?{query}" if query else path


@dataclass(frozen=True)
class Selection:
    query: UsageQuery
    period_params: Mapping[str, str]
    """The period's query parameters. Empty for the default period."""
    now: datetime
    period_issues: Sequence[InputIssue] = ()
    filter_issues: Sequence[InputIssue] = ()
    filter_fields: Sequence[str] = ()
    """The fields that the filter control offers. If empty, the page has no such control."""
    query_case_suggestions: Callable[[], Sequence[CaseSuggestion]] = tuple
    """It queries the ledger, so only a page without results calls it."""

    @property
    def params(self) -> dict[str, object]:
        return {**self.period_params, **self.query.filters}

    @property
    def end(self) -> datetime:
        return min(self.query.period.end, self.now)

    @property
    def last_day(self) -> date:
        return (self.end - timedelta.resolution).date()

    @property
    def has_time_filter(self) -> bool:
        return not self.query.filters.keys().isdisjoint(TIME_DIMENSIONS)

    def build_url(self, path: str, changes: Mapping[str, object] | None = None) -> str:
        """A value of None in `changes` removes that parameter."""
        return build_link(path, self.params | dict(changes or {}))

    def pin_period(self, period: Period | None = None) -> Selection:
        """Return a selection whose links keep `period` while time advances. The default is its own, up to `now`."""
        if period is None:
            start = self.query.period.start
            period = Period(start, self.end) if start < self.end else self.query.period
        params = {name: value for name, value in format_period_params(period).items() if value}
        return replace(self, query=replace(self.query, period=period), period_params=params)

    def build_query(self, *names: str, limit: int | None = None) -> UsageQuery:
        return replace(self.query, group_by=names, limit=limit)

    def count_calls(self, total: UsageRow) -> int:
        """Return the measure of `total` that counts the selected calls.

        `calls` omits refused calls, and the further parts of a call, which can have a cost gap of their own.
        """
        match dict(self.query.filters):
            case {"cost_gap": [gap]} if gap:
                return int(getattr(total, COST_GAP_MEASURES[gap]))
            case {"status": ["refused"]}:
                return total.refused_calls
        return total.calls

    def select_group(self, row: GroupedRow, names: Sequence[str]) -> Selection:
        """Add a filter on the value that `row` has in each of `names`."""
        filters = {**self.query.filters, **{build_filter_key(name): [row[name]] for name in names}}
        return replace(self, query=replace(self.query, filters=filters))

    def find_next_level(self, group_by: Sequence[str] = ()) -> str | None:
        """Return the first drill-down level that `group_by` and the filters leave open, or None for single calls."""
        fixed = {*group_by, *(name for name, values in self.query.filters.items() if len(values) == 1)}
        fixed |= {"tenant"} if self.query.tenant is not None else set()
        return next((name for name in _DRILL_DOWN_LEVELS if name not in fixed), None)

    def build_drill_down_url(self, row: GroupedRow, names: Sequence[str], compare: str | None = None) -> str:
        if "trace_id" in names and row["trace_id"]:
            return build_link("/trace", {"id": row["trace_id"]})
        group, level = self.select_group(row, names), self.find_next_level(names)
        return (
            group.build_url("/explore", {"group_by": level, "compare": compare}) if level else group.build_url("/calls")
        )

    def apply_to_list(self, state: ListState, extra_params: Mapping[str, object] = frozendict()) -> ListState:
        """Make the list's links use the corrected parameters instead of the request's."""
        items = parse_qsl(build_link("", self.params | dict(extra_params))[1:], keep_blank_values=True)
        return replace(state, query_items=items + [item for item in state.query_items if is_list_parameter(item[0])])

    def list_presets(self) -> list[tuple[str, dict[str, str | None], bool]]:
        """Return each preset period's label, its `changes` for `build_url`, and whether it is selected."""
        this_month, last_month = f"{self.now:%Y-%m}", f"{self.now.replace(day=1) - timedelta(days=1):%Y-%m}"
        periods = {since: {"since": since} for since in ("24h", "7d", "30d", "90d")}
        periods |= {"This month": {"from": this_month}, "Last month": {"from": last_month, "to": this_month}}
        no_period, selected = dict.fromkeys(PERIOD_PARAMETERS), dict(self.period_params or DEFAULT_PERIOD)
        return [(label, no_period | params, params == selected) for label, params in periods.items()]

    def format_period(self) -> str:
        """A period of whole days is shown with an inclusive last day, as on an invoice."""
        start, end = self.query.period.start, self.query.period.end
        is_open = end in (MAX_TIMESTAMP, self.now)
        if start != MIN_TIMESTAMP and not is_open and start.time() == end.time() == time.min:
            return f"{format_date_range(start.date(), (end - timedelta(days=1)).date())}, UTC"
        first = "The beginning" if start == MIN_TIMESTAMP else _format_boundary(start)
        return f"{first} until {'now' if is_open else _format_boundary(end)}, UTC"


def _format_boundary(timestamp: datetime) -> str:
    return format_timestamp(timestamp) if timestamp.hour or timestamp.minute else format_date(timestamp)


def build_selection(request: Request, query: UsageQuery) -> Selection:
    """Give `query` the period of `request`."""
    params, issues = parse_period_params(request.query_params)
    check_issues(request, issues)
    effective_params = params or DEFAULT_PERIOD
    period = Period.parse(*map(effective_params.get, ("from", "to", "since")))
    ends_now = "to" not in params and period.end != MAX_TIMESTAMP
    return Selection(replace(query, period=period), params, period.end if ends_now else datetime.now(UTC), issues)


@dataclass(frozen=True)
class SelectionParser:
    """A dependency for which every parameter is a filter, except those of the period, the grouping and the lists."""

    ignored_names: Collection[str] = ()
    """Parameters that the page reads itself."""
    option_names: Collection[str] = ()
    """Parameters that the page validates itself, and that its links keep like filters."""
    aliases: Mapping[str, str] = frozendict()
    """See `FilterParser`."""

    def __call__(self, request: Request, db: Db, reader: TenantReader) -> Selection:
        params, other_names = request.query_params, {*RESERVED_PARAMETERS, *self.ignored_names}
        terms = {key: params.getlist(key) for key in params if key not in other_names and not is_list_parameter(key)}
        options = {name: terms.pop(name) for name in self.option_names if name in terms}
        parser = FilterParser(db, reader.tenant, self.aliases)
        filters = parser.parse_filters(terms)
        check_issues(request, parser.issues)
        query = UsageQuery(split_group_by(params.getlist("group_by")), filters | options, tenant=reader.tenant)
        fields = list_visible_fields(_FILTER_FIELDS, reader.tenant)
        selection = replace(build_selection(request, query), filter_issues=parser.issues, filter_fields=fields)
        return replace(selection, query_case_suggestions=partial(query_case_suggestions, db, selection.query))


RequestedSelection = Annotated[Selection, Depends(SelectionParser())]
RequestedRunSelection = Annotated[Selection, Depends(SelectionParser(option_names=OPTION_NAMES, aliases=LABEL_FILTERS))]
