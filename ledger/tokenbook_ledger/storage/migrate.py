"""Numbered SQL migrations with recorded status.

Each statement in a file ends with a semicolon at the end of a line. It must be idempotent, because an interrupted
migration restarts from its first statement. Files name unreplicated engines, which `replication` rewrites.
"""

import re
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files

from clickhouse_connect.driver.binding import quote_identifier

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage import replication
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.quorum import retry_quorum_errors

_STATUS_TABLE_SQL = """
CREATE TABLE IF NOT EXISTS schema_migrations
(name String, status Enum8('started' = 1, 'applied' = 2), at DateTime64(6, 'UTC') DEFAULT now64(6), id UUID DEFAULT generateUUIDv4())
ENGINE = MergeTree ORDER BY name
"""  # noqa: E501
_CREATED_TABLE = re.compile(r"CREATE TABLE IF NOT EXISTS (\w+)")
# The next statement may reach another replica, so an ALTER waits for all of them.
_DDL_SETTINGS = frozendict(alter_sync=2)


@dataclass(frozen=True)
class Migration:
    name: str
    statements: list[str]


def parse_migration(file_name: str, text: str) -> Migration:
    sql = re.sub(r"^\s*--.*\n", "", text, flags=re.MULTILINE)
    statements = [part.strip() for part in re.split(r";\s*$", sql, flags=re.MULTILINE) if part.strip()]
    return Migration(file_name.removesuffix(".sql"), statements)


@cache
def load_migrations() -> tuple[Migration, ...]:
    migration_files = sorted(files("tokenbook_schemas").joinpath("migrations").iterdir(), key=lambda file: file.name)
    return tuple(parse_migration(file.name, file.read_text("utf-8")) for file in migration_files)


def load_migration_status(db: Database) -> dict[str, str]:
    """Map each migration to `pending`, `started` or `applied`. Raise `UserError` if a newer release migrated `db`."""
    with db.acquire_server_client() as client:
        table = f"{quote_identifier(db.name)}.schema_migrations"
        table_exists = client.query(f"EXISTS TABLE {table}").result_rows[0][0]
        sql = f"SELECT name, max(status) FROM {table} GROUP BY name"
        rows = retry_quorum_errors(lambda: client.query(sql).result_rows) if table_exists else []
    statuses = {migration.name: "pending" for migration in load_migrations()}
    if unknown := sorted(name for name, _ in rows if name not in statuses):
        raise UserError(f"The ledger has migration {unknown[-1]}, which is from a newer release. Upgrade Tokenbook.")
    return statuses | {row[0]: row[1] for row in rows}


def find_pending_migrations(db: Database) -> list[Migration]:
    statuses = load_migration_status(db)
    return [migration for migration in load_migrations() if statuses[migration.name] != "applied"]


def plan_migrations(db: Database, cluster: str | None = None) -> list[Migration]:
    """Return the pending migrations with the statements that `apply_migrations` would run. Read-only."""
    engines = _load_validated_engines(db)
    if migrations := find_pending_migrations(db):
        replication.validate_migration_target(db, engines, cluster)
    render_statement = partial(replication.render_statement, database_engine=engines.database, cluster=cluster)
    return [Migration(migration.name, list(map(render_statement, migration.statements))) for migration in migrations]


def apply_migrations(db: Database, cluster: str | None = None) -> list[str]:
    """Apply the pending migrations, and return their names."""
    migrations = plan_migrations(db, cluster)
    if migrations:
        _create_status_table(db, cluster)
    applied_rows: list[dict[str, str]] = []
    for migration in migrations:
        # One insert ends the previous migration and starts this one.
        db.insert_rows("schema_migrations", [*applied_rows, {"name": migration.name, "status": "started"}])
        for statement in migration.statements:
            db.execute(statement, None, _DDL_SETTINGS)
        applied_rows = [{"name": migration.name, "status": "applied"}]
    db.insert_rows("schema_migrations", applied_rows)
    return [migration.name for migration in migrations]


def require_migrated(db: Database) -> None:
    _load_validated_engines(db)
    if pending := find_pending_migrations(db):
        raise UserError(f"The ledger lacks migration {pending[0].name}. Run `tokenbook migrate` first.")


def load_ledger_id(db: Database) -> str:
    """Return a random id that the first migration generated."""
    return str(db.query_value("SELECT argMin(id, (at, id)) FROM schema_migrations"))[:8]


def _load_validated_engines(db: Database) -> replication.Engines:
    statements = [_STATUS_TABLE_SQL, *(sql for migration in load_migrations() for sql in migration.statements)]
    engines = replication.load_engines(db, _CREATED_TABLE.findall("\n".join(statements)))
    replication.require_complete_replication(engines)
    return engines


def _create_status_table(db: Database, cluster: str | None) -> None:
    database_engine = replication.load_engines(db, ()).database
    # With a cluster, the database may exist on this node only.
    if database_engine is None or cluster is not None:
        on_cluster = f" ON CLUSTER {quote_identifier(cluster)}" if cluster else ""
        with db.acquire_server_client() as client:
            client.command(f"CREATE DATABASE IF NOT EXISTS {quote_identifier(db.name)}{on_cluster}")
    db.execute(replication.render_statement(_STATUS_TABLE_SQL, database_engine, cluster))
