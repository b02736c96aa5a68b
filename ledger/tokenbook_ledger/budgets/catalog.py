"""Combines the budgets of the rules file with the stored ones. Where they conflict, the file has precedence."""

import threading
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.budgets.definitions import (
    UNIQUE_COLUMNS,
    ScopeFilter,
    build_definition_frame,
    build_filter_sql,
    load_stored_definitions,
)
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.write_monitor import WriteMonitor
from tokenbook_schemas.rules import SCOPE_KEYS, WILDCARD, Budget, RuleSet

_LAYOUTS_SQL = f"""
SELECT {", ".join(f"{key} != '' AS has_{key}, {key} = '{WILDCARD}' AS each_{key}" for key in SCOPE_KEYS)},
    period, billing_day, count() AS budget_count, groupUniqArrayArray(channels) AS channel_names
FROM stored_budgets GROUP BY ALL
"""
_BODIES_SQL = "SELECT name, body FROM stored_budgets WHERE name IN {names:Array(String)}"


class Layout(NamedTuple):
    """The properties of a budget that determine the queries for its spend."""

    keys: tuple[str, ...]
    wildcard_keys: tuple[str, ...]
    period: str
    billing_day: int


@dataclass(frozen=True, eq=False)
class BudgetSet:
    """The file's budgets, and a summary of the stored ones whose size does not depend on their number."""

    rules: RuleSet
    file_definitions: pl.DataFrame
    layouts: frozenset[Layout]
    revision: int
    """Increases with each change of the stored budgets."""
    stored_count: int
    stored_channel_names: frozenset[str]
    conflicts: Mapping[str, str]
    """For each stored budget that does not apply because of the rules file, the reason."""
    _loaded_budgets: dict[str, Budget] = field(default_factory=dict)

    @cached_property
    def file_budgets(self) -> dict[str, Budget]:
        return {budget.name: budget for budget in self.rules.budget}

    @property
    def key_sets(self) -> list[tuple[str, ...]]:
        """Each combination of keys that a budget sets. It is empty if there is no budget."""
        return sorted({layout.keys for layout in self.layouts})

    def load_definitions(self, db: Database, scope_filter: ScopeFilter) -> pl.DataFrame:
        """Return the budgets that apply and pass `scope_filter`, with the additional column `source`."""
        in_filter = [pl.col(key).is_in(list(values)) for key, values in scope_filter.items()]
        parts = [self.file_definitions.filter(True, *in_filter)]
        if self.stored_count:
            parts.append(self.drop_conflicts(load_stored_definitions(db, *build_filter_sql(scope_filter))))
        return pl.concat(parts)

    def load_by_name(self, db: Database, names: Collection[str]) -> dict[str, Budget]:
        """Return those of the named budgets that exist and apply. They stay cached, so `names` should be few."""
        missing_names = set(names) - self.file_budgets.keys() - self._loaded_budgets.keys() - self.conflicts.keys()
        if missing_names and self.stored_count:
            for row in db.query_rows(_BODIES_SQL, {"names": list(missing_names)}):
                self._loaded_budgets[row["name"]] = Budget.model_validate_json(row["body"])
        known_budgets = ChainMap(self.file_budgets, self._loaded_budgets)
        return {name: known_budgets[name] for name in names if name in known_budgets}

    def drop_conflicts(self, stored_definitions: pl.DataFrame) -> pl.DataFrame:
        applicable = stored_definitions.filter(~pl.col("name").is_in(list(self.conflicts)))
        return applicable.with_columns(source=pl.lit("stored"))


class BudgetCatalog:
    """Caches the `BudgetSet`. It sees this process's changes at once, and others within `poll_seconds`. Thread-safe."""

    def __init__(self, db: Database, poll_seconds: float = 0) -> None:
        self._db = db
        self._lock = threading.Lock()
        self._monitor = WriteMonitor(db, ["budget_records"], poll_seconds)
        self._budgets: BudgetSet | None = None

    def load_budgets(self, rules: RuleSet) -> BudgetSet:
        """Return the same object while nothing has changed. That case costs at most one small query."""
        with self._lock:
            budgets = self._budgets
            if budgets and budgets.rules is rules and not self._monitor.is_due:
                return budgets
            with self._monitor.track_poll():
                if not budgets or budgets.rules is not rules or budgets.revision != load_revision(self._db):
                    budgets = self._budgets = load_budget_set(self._db, rules)
            return budgets


def load_revision(db: Database) -> int:
    return int(db.query_value("SELECT max(audit_revision) FROM budget_records"))


def load_budget_set(db: Database, rules: RuleSet) -> BudgetSet:
    revision = load_revision(db)
    summaries = db.query_rows(_LAYOUTS_SQL) if revision else []
    layouts = set()
    for row in summaries:
        keys, wildcard_keys = (tuple(key for key in SCOPE_KEYS if row[f"{flag}_{key}"]) for flag in ("has", "each"))
        layouts.add(Layout(keys, wildcard_keys, row["period"], row["billing_day"]))
    for budget in rules.budget:
        wildcard_keys = tuple(key for key, value in budget.scope.items() if value == WILDCARD)
        layouts.add(Layout(tuple(budget.scope), wildcard_keys, budget.period, budget.billing_day))
    file_definitions = build_definition_frame(rules.budget).with_columns(source=pl.lit("file"))
    return BudgetSet(
        rules=rules,
        file_definitions=file_definitions,
        layouts=frozenset(layouts),
        revision=revision,
        stored_count=sum(row["budget_count"] for row in summaries),
        stored_channel_names=frozenset(name for row in summaries for name in row["channel_names"]),
        conflicts=_load_conflicts(db, rules, file_definitions) if summaries else {},
    )


def find_file_conflicts(definitions: pl.DataFrame, rules: RuleSet, file_definitions: pl.DataFrame) -> dict[str, str]:
    """Map the name of each of `definitions` that conflicts with the rules file to the key and the cause."""
    same_scope = definitions.join(file_definitions.select(*UNIQUE_COLUMNS, file_name="name"), UNIQUE_COLUMNS)
    conflicts = {
        name: f"period: budget {file_name!r} in the rules file has the same scope and period"
        for name, file_name in same_scope.select("name", "file_name").iter_rows()
    }
    same_name = definitions.filter(pl.col("name").is_in(_list_entry_names(rules)))["name"]
    return conflicts | dict.fromkeys(same_name, "name: a rule or budget in the rules file has the same name")


def _load_conflicts(db: Database, rules: RuleSet, file_definitions: pl.DataFrame) -> dict[str, str]:
    if not (names := _list_entry_names(rules)):
        return {}
    condition, params = build_filter_sql({key: file_definitions[key].unique().to_list() for key in SCOPE_KEYS})
    stored = load_stored_definitions(db, f"name IN {{names:Array(String)}} OR {condition}", params | {"names": names})
    return find_file_conflicts(stored, rules, file_definitions)


def _list_entry_names(rules: RuleSet) -> list[str]:
    return [rule.name for rule in rules.rule] + [budget.name for budget in rules.budget]
