"""Reads a page's period and filters. An invalid parameter is corrected or dropped, with a message for the page."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fastapi import Request

from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_ledger.periods import Period, get_period_bounds, parse_duration, parse_timestamp
from tokenbook_ledger.reporting.dimension_values import find_stored_values
from tokenbook_ledger.reporting.dimensions import DIMENSION_NAMES, TIME_DIMENSIONS, QueryBinder
from tokenbook_ledger.reporting.filters import (
    COST_GAP,
    COST_GAP_MEASURES,
    ENUMERATED_VALUES,
    MAX_FILTER_VALUES,
    PRICE_STATE_FIELDS,
    Filters,
    build_filter_key,
    check_filter_value,
    parse_filter_key,
)
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.query_limits import QueryLimitExceeded

PERIOD_PARAMETERS = ("since", "from", "to")
DEFAULT_PERIOD = frozendict(since="30d")
_CALENDAR_UNITS = frozendict(month=(r"\d{4}-\d\d", "%Y-%m"), day=(r"\d{4}-\d\d-\d\d", "%Y-%m-%d"))


@dataclass(frozen=True)
class InputIssue:
    term: str
    """The parameter as it was sent, such as `status=Error`."""
    message: str
    is_corrected: bool = False
    """If False, the parameter was not applied."""


def check_issues(request: Request, issues: Sequence[InputIssue]) -> None:
    """Raise `UserError` where the message would not be seen: a download has no notice, and a POST writes."""
    for issue in issues:
        if request.method != "GET" or (request.url.path.endswith(".csv") and not issue.is_corrected):
            raise UserError(f"The parameter `{issue.term}` is not valid. {issue.message}")


def parse_period_params(query_params: Mapping[str, str]) -> tuple[dict[str, str], list[InputIssue]]:
    """Return parameters that `Period.parse` accepts."""
    params, issues = {}, []
    for name in PERIOD_PARAMETERS:
        if text := query_params.get(name, "").strip():
            try:
                (parse_duration if name == "since" else parse_timestamp)(text, f"`{name}`")
                params[name] = text
            except UserError as error:
                issues.append(InputIssue(f"{name}={text}", str(error)))
    if params.keys() >= {"since", "from"}:
        issues.append(InputIssue(f"since={params.pop('since')}", "`from` already sets the start of the period."))
    if params.keys() >= {"from", "to"} and parse_timestamp(params["from"]) >= parse_timestamp(params["to"]):
        term, is_empty = _format_terms(params), params["from"] == params["to"]
        params = {"from": params["to"], "to": _format_inclusive_end(params["from"])}
        message = "`to` is exclusive, so it was extended." if is_empty else "The dates were reversed, and are swapped."
        if parse_timestamp(params["from"]) < parse_timestamp(params["to"]):
            issues.append(InputIssue(term, message, is_corrected=True))
    try:
        Period.parse(params.get("from"), params.get("to"), params.get("since"))
    except UserError as error:
        return {}, [*issues, InputIssue(_format_terms(params), str(error))]
    return params, issues


def _format_inclusive_end(text: str) -> str:
    """Return the exclusive `to` that includes the month or the day `text`. A time is returned unchanged."""
    for unit, (pattern, time_format) in _CALENDAR_UNITS.items():
        if re.fullmatch(pattern, text):
            return get_period_bounds(unit, parse_timestamp(text))[1].strftime(time_format)
    return text


def _format_terms(params: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items())


class FilterParser:
    """Validates filters against the fields and the stored values that `tenant` can see."""

    def __init__(self, db: Database, tenant: str | None, aliases: Mapping[str, str] = frozendict()) -> None:
        """`aliases` maps each filter of the page that is not a dimension to the dimension that has its values."""
        self._db, self._tenant, self._aliases = db, tenant, aliases
        self.issues: list[InputIssue] = []

    def parse_filters(self, filters: Filters) -> dict[str, list[str]]:
        parsed: dict[str, list[str]] = {}
        if sum(map(len, filters.values())) > MAX_FILTER_VALUES:
            self.issues.append(InputIssue(", ".join(filters), f"The limit is {MAX_FILTER_VALUES:,} filter values."))
            return parsed
        for key, values in filters.items():
            try:
                terms = self._parse_filter(key, values)
            except Unavailable, QueryLimitExceeded:  # the filter may be valid, so it must not be dropped
                raise
            except UserError as error:
                self.issues.append(InputIssue(f"{key}={','.join(values)}", str(error)))
                continue
            for new_key, value in terms:
                if value not in parsed.setdefault(new_key, []):
                    parsed[new_key].append(value)
        return parsed

    def parse_field(self, text: str) -> str:
        """Correct the case and the spaces of a field's name, unless a tag has that name. Raise `UserError`."""
        try:
            QueryBinder(self._db, self._tenant).resolve_dimension(self._aliases.get(text, text))
        except UserError:
            if (name := text.strip().lower().replace(" ", "_")) == text or name not in DIMENSION_NAMES:
                raise
            return self.parse_field(name)
        return text

    def _parse_filter(self, key: str, values: Sequence[str]) -> list[tuple[str, str]]:
        text, is_negated = parse_filter_key(key)
        if (word := text.strip().lower()) in COST_GAP_MEASURES and {*values} <= {"", "true", "1"} and not is_negated:
            self._add_correction(f"{key}={values[0]}", COST_GAP, word, "")
            return [(COST_GAP, word)]
        name = COST_GAP if word == COST_GAP else self.parse_field(text)
        padded = [value for value in values if value != value.strip()]
        is_free_text = name not in (*ENUMERATED_VALUES, *TIME_DIMENSIONS)
        stored = self._find_stored_values(name, padded) if padded and is_free_text else ()
        terms = []
        for value in values:
            new_name, new_value = (name, value) if value in stored else _normalize_term(name, value)
            try:
                check_filter_value(new_name, new_value)
            except UserError as error:
                self.issues.append(InputIssue(f"{key}={value}", str(error)))
                continue
            new_key = build_filter_key(new_name, is_negated=is_negated)
            if (new_key, new_value) != (key, value):
                reason = " No call has the value with its spaces." if value in padded and is_free_text else ""
                self._add_correction(f"{key}={value}", new_key, new_value, reason)
            terms.append((new_key, new_value))
        return terms

    def _find_stored_values(self, name: str, values: Sequence[str]) -> Collection[str]:
        return find_stored_values(self._db, self._aliases.get(name, name), values, self._tenant)

    def _add_correction(self, term: str, key: str, value: str, reason: str) -> None:
        self.issues.append(InputIssue(term, f"Corrected to `{key}={value}`.{reason}", is_corrected=True))


def _normalize_term(name: str, value: str) -> tuple[str, str]:
    word = value.strip().lower()
    if name in PRICE_STATE_FIELDS and word in COST_GAP_MEASURES:
        return COST_GAP, word
    return name, word if name in ENUMERATED_VALUES else value.strip()
