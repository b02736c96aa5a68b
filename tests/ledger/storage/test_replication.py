"""chDB cannot run a Replicated database or table, so these tests substitute the engine names that a server reports."""

import re

import pytest

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage import replication
from tokenbook_ledger.storage.migrate import apply_migrations, load_migrations, plan_migrations, require_migrated
from tokenbook_ledger.storage.replication import Engines, load_engines, render_statement

LOCAL = {"usage_raw": "ReplacingMergeTree"}
REPLICATED = {"hour_bumps": "ReplicatedSummingMergeTree"}
SHARED = {"hour_bumps": "SharedSummingMergeTree"}


@pytest.fixture
def set_engines(monkeypatch):
    def patch_engines(database, tables, shard_count=1):
        monkeypatch.setattr(replication, "load_engines", lambda *_: Engines(database, tables))
        monkeypatch.setattr(replication, "count_shards", lambda _: shard_count)

    return patch_engines


def test_engines_are_read_for_the_requested_tables_only(db, empty_db):
    assert load_engines(db, ["usage_raw", "absent"]) == Engines("Atomic", LOCAL)
    assert load_engines(empty_db, ["usage_raw"]) == Engines(None, {})
    assert replication.count_shards(db) == 0


@pytest.mark.parametrize(
    ("database", "tables", "cluster", "engine_prefix"),
    [
        (None, {}, None, ""),
        ("Atomic", LOCAL, None, ""),
        (None, {}, "my cluster", "Replicated"),
        ("Atomic", REPLICATED, "my cluster", "Replicated"),
        ("Replicated", {}, None, "Replicated"),
        ("Replicated", REPLICATED, None, "Replicated"),
        ("Shared", SHARED, None, ""),
    ],
)
def test_every_statement_matches_the_deployment(db, empty_db, set_engines, database, tables, cluster, engine_prefix):
    set_engines(database, tables)
    planned = [sql for migration in plan_migrations(empty_db, cluster) for sql in migration.statements]
    originals = [sql for migration in load_migrations() for sql in migration.statements]
    parsed = db.query_value("SELECT arrayMap(sql -> formatQuerySingleLine(sql), {sql:Array(String)})", {"sql": planned})
    for original, statement in zip(originals, parsed, strict=True):
        engines = re.findall(r"ENGINE = (\w+)", original)
        assert re.findall(r"ENGINE = (\w+)", statement) == [engine_prefix + engine for engine in engines]
        assert ("ON CLUSTER `my cluster`" in statement) == bool(cluster)
        assert ("('/clickhouse/" in statement) == bool(cluster and engines)


def test_engine_arguments_follow_the_keeper_arguments():
    statement = "CREATE TABLE t (v UInt8) ENGINE = ReplacingMergeTree(v)"
    assert render_statement(statement, "Atomic", "main").endswith("'{replica}', v)")
    assert render_statement(statement, "Replicated", None).endswith("ENGINE = ReplicatedReplacingMergeTree(v)")


@pytest.mark.parametrize(
    ("database", "tables", "shard_count", "cluster", "message"),
    [
        ("Atomic", REPLICATED, 1, None, "created with --cluster"),
        ("Atomic", LOCAL, 1, "main", "created without --cluster"),
        ("Replicated", {}, 1, "main", "Omit --cluster"),
        ("Shared", {}, 1, "main", "Omit --cluster"),
        ("Replicated", {}, 2, None, "has 2 shards"),
        ("Replicated", {}, 0, None, "has 0 shards"),
    ],
)
def test_migrate_rejects_a_mismatch(empty_db, set_engines, database, tables, shard_count, cluster, message):
    set_engines(database, tables, shard_count)
    with pytest.raises(UserError, match=message):
        apply_migrations(empty_db, cluster)


def test_a_cluster_ledger_without_pending_migrations_needs_no_cluster_option(db, set_engines):
    set_engines("Atomic", REPLICATED)
    assert apply_migrations(db) == []


@pytest.mark.parametrize("operation", [apply_migrations, require_migrated])
@pytest.mark.parametrize(("database", "tables"), [("Replicated", LOCAL), ("Atomic", LOCAL | REPLICATED)])
def test_a_replicated_ledger_with_an_unreplicated_table_is_rejected(db, set_engines, operation, database, tables):
    set_engines(database, tables)
    with pytest.raises(UserError, match="first: usage_raw"):
        operation(db)
