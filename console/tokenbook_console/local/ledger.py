"""Opens and prepares a ledger, and converts failures to actionable errors."""

from importlib.util import find_spec

from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.disk import require_free_space
from tokenbook_ledger.storage.migrate import apply_migrations
from tokenbook_ledger.storage.retention import seal_expired_hours, sync_run_retention


def open_ledger(data_directory: DataDirectory | None, url: str | None) -> Database:
    """Connect to the server at `url`. Without a `url`, open the embedded engine in `data_directory`."""
    if url:
        try:
            db = Database.from_url(url)
            with db.acquire_server_client():
                pass
        except ValueError:  # its message may contain part of the password
            raise UserError("The ClickHouse URL is malformed. Percent-encode any # / ? in its password.") from None
        except DATABASE_ERRORS as error:
            error_class = UserError if "AUTHENTICATION_FAILED" in str(error) else Unavailable
            raise error_class(f"Cannot use the ClickHouse server: {error}") from error
        return db
    if not data_directory:
        raise UserError("Pass --clickhouse, or set TOKENBOOK_CLICKHOUSE.")
    require_embedded_engine(data_directory)
    return Database.from_directory(data_directory.clickhouse_directory)


def require_embedded_engine(data_directory: DataDirectory) -> None:
    """Raise `UserError` if the engine cannot start in `data_directory`."""
    if not find_spec("chdb"):
        raise UserError("The embedded ClickHouse is not installed. Install tokenbook[embedded], or pass --clickhouse.")
    require_free_space(data_directory.path)  # the engine writes files when it starts, even for a read


def prepare_ledger(db: Database, cluster: str | None = None) -> None:
    apply_migrations(db, cluster)
    sync_run_retention(db)
    seal_expired_hours(db)
    ensure_first_card(db)
