"""Named API tokens with scopes. Only a hash of each secret is stored."""

import hashlib
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from tokenbook_ledger.access.results import Scope, StoredToken
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database

_FROM_ACTIVE_TOKENS = "FROM api_tokens FINAL WHERE NOT revoked"
_CACHE_TTL_S = 5.0
_MIN_RELOAD_INTERVAL_S = 0.2


@dataclass(frozen=True)
class Principal:
    name: str
    scope: Scope
    tenant: str | None = None
    """If set, the principal can read only this tenant's rows, or call the gateway only as this tenant."""

    def has_scope(self, scope: Scope) -> bool:
        return self.scope in (scope, "admin")


def generate_secret() -> str:
    return f"tb_{secrets.token_urlsafe(32)}"


class TokenStore:
    """Caches tokens for `_CACHE_TTL_S`, so a revocation by another console takes effect within that time."""

    def __init__(self, db: Database, admin_secret: str | None = None) -> None:
        self._db = db
        self._admin_principals = {_hash_secret(admin_secret): Principal("admin", "admin")} if admin_secret else {}
        self._cached_principals: dict[str, Principal] = {}
        self._revoked_names: dict[str, str] = {}
        self._loaded_at = float("-inf")
        self._ingest_reload_lock = threading.Lock()

    def authenticate_secret(self, secret: str) -> Principal | None:
        """Cached ingest tokens stay valid while ClickHouse is unavailable, because ingestion needs only Kafka."""
        secret_hash = _hash_secret(secret)
        if secret_hash in self._admin_principals:
            return self._admin_principals[secret_hash]
        cached = self._cached_principals.get(secret_hash)
        if time.monotonic() - self._loaded_at > (_CACHE_TTL_S if cached else _MIN_RELOAD_INTERVAL_S):
            if not cached or cached.scope != "ingest":
                self._reload_cache()
            elif self._ingest_reload_lock.acquire(blocking=False):  # a hung query blocks only one producer
                try:
                    with suppress(*DATABASE_ERRORS):
                        self._reload_cache()
                finally:
                    self._ingest_reload_lock.release()
        return self._cached_principals.get(secret_hash)

    def get_revoked_name(self, secret: str) -> str | None:
        """Return the name of the revoked token that has `secret`. It reads only the cache."""
        return self._revoked_names.get(_hash_secret(secret))

    def create_token(self, name: str, scope: Scope, tenant: str | None, created_by: str) -> str:
        """Return the new token's secret, which cannot be retrieved again."""
        if tenant is not None and scope == "admin":
            raise UserError("An admin token cannot be restricted to one tenant.")
        if name == "admin" or any(token.name == name for token in self.list_tokens()):
            raise UserError(f"A token named {name!r} already exists. Revoke it, or choose another name.")
        secret = generate_secret()
        token = {"secret_hash": _hash_secret(secret), "name": name, "scope": scope, "tenant": tenant}
        self._db.insert_rows("api_tokens", [token | {"created_by": created_by, "created_at": datetime.now(UTC)}])
        self._reload_cache()
        return secret

    def revoke_token(self, name: str, revoked_by: str, reason: str = "") -> None:
        rows = self._db.query_rows(f"SELECT * {_FROM_ACTIVE_TOKENS} AND name = {{name:String}}", {"name": name})
        if not rows:
            raise NotFound(f"No token is named {name!r}.")
        revocation = {"revoked_by": revoked_by, "revoked_at": datetime.now(UTC), "revocation_reason": reason}
        self._db.insert_rows("api_tokens", [row | revocation | {"revoked": 1} for row in rows])
        self._reload_cache()

    def load_token(self, name: str) -> StoredToken:
        if token := next((token for token in self.list_tokens() if token.name == name), None):
            return token
        raise NotFound(f"No token is named {name!r}.")

    def list_tokens(self) -> list[StoredToken]:
        sql = f"SELECT name, scope, tenant, created_by, created_at {_FROM_ACTIVE_TOKENS} ORDER BY name"
        return [StoredToken(**row) for row in self._db.query_rows(sql)]

    def _reload_cache(self) -> None:
        started_at = time.monotonic()
        rows = self._db.query_rows("SELECT secret_hash, name, scope, tenant, revoked FROM api_tokens FINAL")
        if started_at > self._loaded_at:
            self._revoked_names = {row["secret_hash"]: row["name"] for row in rows if row["revoked"]}
            active_rows = [row for row in rows if not row.pop("revoked")]
            principals = {row.pop("secret_hash"): Principal(**row) for row in active_rows}
            self._cached_principals, self._loaded_at = principals, started_at


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
