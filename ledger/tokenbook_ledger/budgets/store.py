"""Writes stored budgets and reads their audit log. A write is one block, so it is applied completely or not at all."""

import random
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import polars as pl
import pyarrow as pa

from tokenbook_ledger.budgets.catalog import find_file_conflicts, load_revision
from tokenbook_ledger.budgets.definitions import UNIQUE_COLUMNS, build_definition_frame, load_stored_definitions
from tokenbook_ledger.budgets.input_formats import raise_line_errors
from tokenbook_ledger.budgets.results import BudgetChange, BudgetHistory, BudgetUpdate
from tokenbook_ledger.errors import NotFound, Unavailable, UserError
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.locks import try_acquire_lock
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.rules import SCOPE_KEYS, Budget, RuleSet

MAX_STORED_BUDGETS = 2_000_000
_LOCK_TTL_SECONDS = 60
_LOCK_TIMEOUT_SECONDS = 20
_MAX_RETRY_DELAY_SECONDS = 0.3
_BUSY_MESSAGE = "Another request is changing the budgets. Nothing was changed. Retry."
_PROCESS_LOCK = threading.Lock()
_HISTORY_MATCHES_SQL = """
FROM budget_changes WHERE {name:String} IN ('', name)
    AND ({search:String} = '' OR positionCaseInsensitiveUTF8(concat(name, ' ', actor), {search:String}) > 0)
"""
HISTORY_SORT_COLUMNS = frozendict(time="revision", actor="actor", name="name")


def save_budgets(db: Database, rules: RuleSet, budgets: Mapping[int, Budget], actor: str) -> BudgetUpdate:
    """Create or replace `budgets` by name. The keys are line numbers, for errors. `rules` are the running rules."""
    new = build_definition_frame(list(budgets.values())).with_columns(
        line=pl.Series(list(budgets), dtype=pl.Int64),
        channels=pl.Series(pa.array([budget.channels or () for budget in budgets.values()], pa.list_(pa.string()))),
        body=pl.Series([budget.model_dump_json() for budget in budgets.values()], dtype=pl.String),
    )
    raise_line_errors(_find_rule_conflicts(new, rules))
    with _acquire_write_lock(db):
        revision = load_revision(db) + 1
        stored = _load_related_budgets(db, new)
        raise_line_errors(_find_scope_conflicts(new, stored.join(new, "name", "anti")))
        rows = new.drop("line").join(stored.select("name", previous_body="body"), "name", "left")
        changes = rows.filter(pl.col("body").ne_missing(pl.col("previous_body")))
        created_count = changes["previous_body"].null_count()
        if created_count and db.query_value("SELECT count() FROM stored_budgets") + created_count > MAX_STORED_BUDGETS:
            raise UserError(f"A ledger stores at most {MAX_STORED_BUDGETS:,} budgets. Nothing was changed.")
        vacated = stored.join(changes, "name", "semi").join(changes, UNIQUE_COLUMNS, "anti")
        _insert_records(db, revision, actor, current=changes, vacated=vacated, audit=changes)
    changed_count = changes.height - created_count
    return BudgetUpdate(created=created_count, changed=changed_count, unchanged=new.height - changes.height)


def remove_budget(db: Database, rules: RuleSet, name: str, actor: str) -> BudgetChange:
    with _acquire_write_lock(db):
        revision = load_revision(db) + 1
        stored = load_stored_definitions(db, "name = {name:String}", {"name": name}, extra_columns=["body"])
        if stored.is_empty():
            if any(budget.name == name for budget in rules.budget):
                raise UserError(f"Budget {name!r} is defined in the rules file. Remove it there.")
            raise NotFound(f"No stored budget is named {name!r}.")
        audit = stored.rename({"body": "previous_body"})
        _insert_records(db, revision, actor, current=stored.clear(), vacated=stored, audit=audit)
        return query_history(db, name, 1).rows[0]


def count_changes(db: Database, name: str | None, search: str) -> int:
    return int(db.query_value(f"SELECT count() {_HISTORY_MATCHES_SQL}", {"name": name or "", "search": search}))


def query_history(
    db: Database,
    name: str | None,
    limit: int,
    offset: int = 0,
    search: str = "",
    order: tuple[str, bool] = ("time", True),
) -> BudgetHistory:
    """`order` is a key of `HISTORY_SORT_COLUMNS`, and whether it is descending."""
    rows = db.query_rows(
        f"SELECT revision, at, actor, name, previous_body, body {_HISTORY_MATCHES_SQL}"
        f" ORDER BY {HISTORY_SORT_COLUMNS[order[0]]} {'DESC' if order[1] else 'ASC'}, revision DESC, name"
        " LIMIT {limit:UInt32} OFFSET {offset:UInt64}",
        {"name": name or "", "search": search, "limit": limit + 1, "offset": offset},
    )
    changes = []
    for row in rows[:limit]:
        bodies = (row.pop("previous_body"), row.pop("body"))
        old, new = (Budget.model_validate_json(body) if body else None for body in bodies)
        changes.append(BudgetChange(**row, old=old, new=new))
    return BudgetHistory(rows=changes, truncated=len(rows) > limit)


@contextmanager
def _acquire_write_lock(db: Database) -> Iterator[None]:
    """Serialize the writers of all consoles, because a write depends on the budgets that it has read."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    if not _PROCESS_LOCK.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
        raise Unavailable(_BUSY_MESSAGE)
    try:
        while True:
            with try_acquire_lock(db, "budgets", _LOCK_TTL_SECONDS) as is_acquired:
                if is_acquired:
                    yield
                    return
            if time.monotonic() > deadline:
                raise Unavailable(_BUSY_MESSAGE)
            time.sleep(random.uniform(0, _MAX_RETRY_DELAY_SECONDS))
    finally:
        _PROCESS_LOCK.release()


def _load_related_budgets(db: Database, new: pl.DataFrame) -> pl.DataFrame:
    """Return at least the stored budgets that share a name or a scope with one of `new`."""
    # The driver formats a long list slowly, so each list is sent as a few JSON arrays.
    params = {
        name: [part.select(pl.struct(values=pl.col(name).implode()).struct.json_encode()).item() for part in parts]
        for name in ("name", *SCOPE_KEYS)
        if (parts := new.select(name).unique().iter_slices(50))
    }
    same_name, *same_scope = (
        f"{name} IN (SELECT arrayJoin(JSONExtract(arrayJoin({{{name}:Array(String)}}), 1, 'Array(String)')))"
        for name in params
    )
    condition = f"{same_name} OR {' AND '.join(same_scope)}"
    return load_stored_definitions(db, condition, params, extra_columns=["body"])


def _find_rule_conflicts(new: pl.DataFrame, rules: RuleSet) -> Iterator[tuple[int, str]]:
    conflicts = find_file_conflicts(new, rules, build_definition_frame(rules.budget))
    for line, name in new.filter(pl.col("name").is_in(list(conflicts))).select("line", "name").iter_rows():
        yield line, f"{conflicts[name]}. Change it there, or remove it there first."
    channel_names = tuple(channel.name for channel in rules.channel)
    channels = new.filter(pl.col("channels").list.len() > 0).select("line", "channels").explode("channels")
    for line, name in channels.filter(~pl.col("channels").is_in(list(channel_names))).iter_rows():
        hint = format_choices_hint(name, channel_names) if channel_names else "The running rules have no [[channel]]."
        yield line, f"channels: no running channel is named {name!r}. {hint}"


def _find_scope_conflicts(new: pl.DataFrame, others: pl.DataFrame) -> Iterator[tuple[int, str]]:
    conflicts = new.join(others.select(*UNIQUE_COLUMNS, other_name="name"), UNIQUE_COLUMNS).sort("line")
    for line, name in conflicts.select("line", "other_name").iter_rows():
        yield line, f"period: the stored budget {name!r} has the same scope and period. Use that name, or remove it."


def _insert_records(
    db: Database, revision: int, actor: str, *, current: pl.DataFrame, vacated: pl.DataFrame, audit: pl.DataFrame
) -> None:
    """`vacated` are the scopes and periods that no longer have a budget."""
    parts = [
        current.drop("previous_body", strict=False).with_columns(audit_revision=0, is_removed=False),
        vacated.select(UNIQUE_COLUMNS).with_columns(audit_revision=0, is_removed=True),
        audit.select(*UNIQUE_COLUMNS, "name", "^.*body$").with_columns(audit_revision=revision, is_removed=False),
        # This row has no scope, so it survives an erasure, and no revision is used twice.
        audit.head(1).select(audit_revision=pl.repeat(revision, pl.len()), is_removed=pl.repeat(False, pl.len())),
    ]
    # ClickHouse stores a null as the column's default.
    records = pl.concat(parts, how="diagonal_relaxed")
    db.insert("budget_records", records.with_columns(revision=revision, actor=pl.lit(actor)))
