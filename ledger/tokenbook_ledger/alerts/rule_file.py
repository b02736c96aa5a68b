"""Loads a rules file. Each error names its entry, key and cause, and never includes a channel's values."""

import logging
import os
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from tokenbook_ledger.alerts.channels import resolve_target
from tokenbook_ledger.config_files import parse_toml, read_text
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.rule_errors import describe_cause, describe_entry_error, list_errors
from tokenbook_schemas.rules import MAX_FILE_BYTES, RESERVED_PREFIX, Budget, Channel, Rule, RuleSet

log = logging.getLogger("tokenbook.alerts")

_MAX_ERRORS = 20
_TABLE_MODELS: frozendict[str, type[BaseModel]] = frozendict(rule=Rule, budget=Budget, channel=Channel)


class RulesFile:
    def __init__(self, path: Path) -> None:
        """Raise `UserError` for an invalid file, or for a secret that is missing from the environment."""
        self._path = path
        self._last_signature = self._loaded_signature = self._read_stat_signature()
        self.rules = self._load_rules()
        self.problems: list[str] = []

    def refresh_rules(self) -> None:
        """Load an edit once two consecutive calls see the same file, because a partly written file can be valid."""
        signature = self._read_stat_signature()
        if signature == self._last_signature != self._loaded_signature:
            self._loaded_signature = signature
            try:
                self.rules, self.problems = self._load_rules(), []
                log.info("Reloaded the rules from %s.", self._path)
            except UserError as error:
                self.problems = [f"An edit was rejected: {line}" for line in str(error).split("\n")]
                log.error("The previous rules keep running. %s", " ".join(self.problems))
        self._last_signature = signature

    def _read_stat_signature(self) -> tuple[int, ...]:
        try:
            stat = self._path.stat()
        except OSError:
            return ()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def _load_rules(self) -> RuleSet:
        rules = read_rules(self._path)
        for channel in rules.channel:
            try:
                resolve_target(channel, os.environ)
            except UserError as error:
                raise UserError(f"{self._path}: {error}") from None
        return rules


def read_rules(path: Path) -> RuleSet:
    return parse_rules(read_text(path, MAX_FILE_BYTES), str(path))


def parse_rules(text: str, source: str) -> RuleSet:
    """Raise `UserError` with one line for each error. `source` names the text in the message."""
    tables = parse_toml(text, source, max_bytes=MAX_FILE_BYTES, parse_float=Decimal)
    try:
        rules = RuleSet.model_validate(tables)
        problems = list(islice(_find_conflicts(rules), _MAX_ERRORS))
    except ValidationError as validation_error:
        errors = list_errors(validation_error)
        problems = [_format_validation_error(error, tables) for error in errors[:_MAX_ERRORS]]
    if not problems and "rule" not in tables and "budget" not in tables:
        problems = ["it has no [[rule]] and no [[budget]]. To run without any, write `rule = []`."]
    if problems:
        raise UserError("\n".join(f"{source}: {problem}" for problem in problems))
    return rules


def _format_validation_error(error: Any, tables: dict[str, Any]) -> str:
    table, *location = error["loc"]
    if not location:
        if table not in _TABLE_MODELS:
            return f"{table}: unknown table. {format_choices_hint(table, tuple(_TABLE_MODELS))}"
        if error["type"] == "tuple_type":
            return f"{table}: begin each entry with [[{table}]], in double brackets."
        return f"{table}: {describe_cause(error)}"
    index, *keys = location
    entry = tables[table][index]
    name = entry.get("name") if isinstance(entry, dict) else None
    subject = f"{table} {name[:100]!r}" if isinstance(name, str) else f"{table} number {index + 1}"
    return f"{subject}, {describe_entry_error(error, keys[0] if keys else None, _TABLE_MODELS[table])}"


def _find_conflicts(rules: RuleSet) -> Iterator[str]:
    channel_names = tuple(channel.name for channel in rules.channel)
    for name in {name for name in channel_names if channel_names.count(name) > 1}:
        yield f"channel {name!r}, name: another channel has the same name."
    entry_names: set[str] = set()
    entries: list[Rule | Budget] = [*rules.rule, *rules.budget]
    for entry in entries:
        subject = f"{type(entry).__name__.lower()} {entry.name!r}"
        if entry.name in entry_names:
            yield f"{subject}, name: another rule or budget has the same name."
        if entry.name.startswith(RESERVED_PREFIX):
            yield f"{subject}, name: the prefix {RESERVED_PREFIX} is reserved for the built-in alerts."
        entry_names.add(entry.name)
        for name in entry.channels or ():
            if name not in channel_names:
                hint = format_choices_hint(name, channel_names) if channel_names else ""
                yield f"{subject}, channels: no [[channel]] is named {name!r}. {hint}"
    names_by_scope: dict[object, str] = {}
    for budget in rules.budget:
        first_name = names_by_scope.setdefault((budget.period, *budget.scope.items()), budget.name)
        if first_name != budget.name:
            yield f"budget {budget.name!r}, period: budget {first_name!r} covers the same calls by the {budget.period}."
