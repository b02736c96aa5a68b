"""Suggestions for the filter control."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel

from tokenbook_console.api.context import Db
from tokenbook_console.dashboard.rendering import PageRoute
from tokenbook_console.dashboard.selection import Selection, SelectionParser
from tokenbook_ledger.reporting.dimension_values import suggest_values
from tokenbook_ledger.reporting.events import query_recent_tag_fields
from tokenbook_ledger.runs.constants import LABEL_FILTERS, OPTION_NAMES
from tokenbook_schemas.limits import MAX_LABEL_CHARS

router = APIRouter(route_class=PageRoute)

_MAX_SUGGESTIONS = 50
_IGNORED_NAMES = ("field", "search", *OPTION_NAMES, *LABEL_FILTERS, *(f"{name}!" for name in LABEL_FILTERS))


class FilterSuggestions(BaseModel):
    values: list[str]
    has_more: bool
    tag_fields: list[str]


@router.get("/filter-values")
def list_filter_values(
    db: Db,
    selection: Annotated[Selection, Depends(SelectionParser(ignored_names=_IGNORED_NAMES))],
    field: str = "model",
    search: Annotated[str, Query(max_length=MAX_LABEL_CHARS)] = "",
) -> FilterSuggestions:
    values = suggest_values(db, selection.query, field, search.strip(), _MAX_SUGGESTIONS + 1)
    return FilterSuggestions(
        values=values[:_MAX_SUGGESTIONS],
        has_more=len(values) > _MAX_SUGGESTIONS,
        tag_fields=query_recent_tag_fields(db, selection.query.period, selection.query.tenant),
    )
