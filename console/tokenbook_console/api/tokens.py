from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from tokenbook_console.api.context import Admin, AnyPrincipal, AppServices
from tokenbook_console.api.errors import describe_errors
from tokenbook_ledger.access.results import CreatedToken, RevokedToken, Scope, TokenGrant, TokenList
from tokenbook_schemas.event import Name

router = APIRouter(prefix="/v1/tokens", tags=["tokens"])

TOKEN_NAME_PATTERN = r"^\w[\w.@-]{0,63}$"
ReasonParameter = Annotated[str, Query(max_length=2000, description="Recorded in the audit log.")]


class NewToken(BaseModel, extra="forbid"):
    name: Annotated[str, Field(pattern=TOKEN_NAME_PATTERN)]
    scope: Scope
    tenant: Name | None = None


@router.get("")
def list_tokens(_: Admin, services: AppServices) -> TokenList:
    return TokenList(tokens=services.tokens.list_tokens())


@router.get("/current")
def get_current_token(principal: AnyPrincipal) -> TokenGrant:
    """The name, scope and tenant of the request's own token. The gateway checks its callers' tokens here."""
    return TokenGrant(name=principal.name, scope=principal.scope, tenant=principal.tenant)


@router.post("", status_code=201, responses=describe_errors({400: "`name` is in use, or `tenant` is not allowed."}))
def create_token(admin: Admin, services: AppServices, body: NewToken) -> CreatedToken:
    """Creates a token. Only this response contains its secret."""
    secret = services.tokens.create_token(body.name, body.scope, body.tenant, admin.name)
    return CreatedToken(**body.model_dump(), token=secret)


@router.delete("/{name}", responses=describe_errors({404: "No token has the name."}))
def revoke_token(admin: Admin, services: AppServices, name: str, reason: ReasonParameter = "") -> RevokedToken:
    services.tokens.revoke_token(name, admin.name, reason)
    return RevokedToken(revoked=name)
