"""The parameters of the Runs page that are not filters on calls."""

from dataclasses import replace
from typing import Any

from fastapi import Request
from pydantic import TypeAdapter, ValidationError

from tokenbook_console.api.runs import CallThreshold, CostThreshold
from tokenbook_console.dashboard.selection import Selection
from tokenbook_console.dashboard.selection_input import InputIssue, check_issues
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.runs.constants import OPTION_NAMES, RunUnit
from tokenbook_ledger.runs.query import RunQuery
from tokenbook_ledger.serialization import expand_exponent
from tokenbook_schemas.validation_errors import describe_validation_error

_ADAPTERS: frozendict[str, TypeAdapter[Any]] = frozendict(
    unit=TypeAdapter(RunUnit), min_cost_usd=TypeAdapter(CostThreshold), min_calls=TypeAdapter(CallThreshold)
)


def remove_run_options(query: UsageQuery) -> UsageQuery:
    return replace(query, filters={key: values for key, values in query.filters.items() if key not in OPTION_NAMES})


def parse_run_options(request: Request, selection: Selection) -> tuple[RunQuery, Selection]:
    """Return the query, and `selection` with a filter issue in place of each invalid option."""
    options, issues = {}, []
    for name in OPTION_NAMES:
        for text in selection.query.filters.get(name, ())[-1:]:
            if name not in _ADAPTERS:
                issues.append(InputIssue(f"{name}={text}", "Use the list's headings and page buttons instead."))
                continue
            try:
                options[name] = _ADAPTERS[name].validate_python(text.strip().lower())
            except ValidationError as error:
                issues.append(InputIssue(f"{name}={text}", f"{describe_validation_error(error.errors()[0])[1]}."))
    check_issues(request, issues)
    usage = remove_run_options(selection.query)
    filters = {**usage.filters, **{name: [str(expand_exponent(value))] for name, value in options.items()}}
    selection = replace(
        selection, query=replace(usage, filters=filters), filter_issues=[*selection.filter_issues, *issues]
    )
    return RunQuery(usage, **options), selection
