"""The results of token operations."""

from typing import Literal

from tokenbook_ledger.results import ResultModel, Timestamp

Scope = Literal["ingest", "read", "admin"]


class TokenGrant(ResultModel):
    name: str
    scope: Scope
    tenant: str | None
    """If set, a read token can read only this tenant's rows, and an ingest token works only at the gateway."""


class CreatedToken(TokenGrant):
    token: str
    """The secret. It cannot be retrieved again."""


class StoredToken(TokenGrant):
    created_by: str
    created_at: Timestamp


class TokenList(ResultModel):
    tokens: list[StoredToken]


class RevokedToken(ResultModel):
    revoked: str
    """The token's name."""
