"""The creations and revocations of tokens, for the audit log."""

from datetime import datetime
from typing import Literal, NamedTuple

from tokenbook_ledger.access.results import Scope
from tokenbook_ledger.storage.database import Database

_CHANGES_SQL = """
SELECT * FROM (
    SELECT created_at AS at, created_by AS actor, 'created' AS action, '' AS reason, name, scope, tenant
    FROM api_tokens FINAL
    UNION ALL
    SELECT assumeNotNull(revoked_at), revoked_by, 'revoked', revocation_reason, name, scope, tenant
    FROM api_tokens FINAL WHERE revoked_at IS NOT NULL
) ORDER BY at DESC, action DESC LIMIT {limit:UInt64}
"""


class TokenChange(NamedTuple):
    at: datetime
    actor: str
    action: Literal["created", "revoked"]
    reason: str
    name: str
    scope: Scope
    tenant: str | None


def list_token_changes(db: Database, limit: int) -> list[TokenChange]:
    """Latest first. It omits a revocation whose time was not stored."""
    return [TokenChange(**row) for row in db.query_rows(_CHANGES_SQL, {"limit": limit})]
