"""Finds the stored spelling of a filter value that has the wrong case, for a page without results."""

from dataclasses import dataclass, replace
from itertools import islice

from tokenbook_ledger.reporting.dimension_values import suggest_values
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS
from tokenbook_ledger.reporting.filters import ENUMERATED_VALUES, parse_filter_key
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.runs.constants import LABEL_FILTERS, OPTION_NAMES
from tokenbook_ledger.storage.database import Database

_MAX_CHECKED_VALUES = 5
_MAX_CANDIDATES = 1000
_SKIPPED_NAMES = frozenset({*ENUMERATED_VALUES, *TIME_DIMENSIONS, *OPTION_NAMES})


@dataclass(frozen=True)
class CaseSuggestion:
    name: str
    stored_value: str
    filter_values: list[str]
    """The values of the filter `name`, with `stored_value` in place of the misspelled one."""


def query_case_suggestions(db: Database, query: UsageQuery) -> list[CaseSuggestion]:
    """Search the period and the tenant of `query`. Each checked value costs one query."""
    terms = (
        (name, value)
        for name, values in query.filters.items()
        if name not in _SKIPPED_NAMES and not parse_filter_key(name).is_negated
        for value in values
        if value.lower() != value.upper()
    )
    suggestions, unfiltered_query = [], replace(query, filters={})
    for name, value in islice(terms, _MAX_CHECKED_VALUES):
        candidates = suggest_values(db, unfiltered_query, LABEL_FILTERS.get(name, name), value, _MAX_CANDIDATES)
        stored_value = next((candidate for candidate in candidates if candidate.lower() == value.lower()), None)
        if stored_value and value not in candidates:
            filter_values = [stored_value if other == value else other for other in query.filters[name]]
            suggestions.append(CaseSuggestion(name, stored_value, filter_values))
    return suggestions
