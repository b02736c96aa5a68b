"""Lists, creates and revokes API tokens. A new secret is only in the body of one response."""

import re

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Admin, AppServices, Services
from tokenbook_console.api.tokens import TOKEN_NAME_PATTERN, NewToken
from tokenbook_console.dashboard.forms import FormState, SubmittedForm, build_redirect
from tokenbook_console.dashboard.listing import MemoryList
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.access.results import CreatedToken
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.reporting.dimension_values import find_stored_values

router = APIRouter(route_class=PageRoute, prefix="/tokens")

_TOKENS = MemoryList(
    "tokens",
    "token",
    sort_keys={"name": "name", "scope": "scope", "tenant": "tenant", "created": "created_at"},
    default_sort="name",
    search_hint="name, scope or tenant",
    search_fields=["name", "scope", "tenant"],
)


@router.get("")
def show_tokens(request: Request, _: Admin, services: AppServices) -> Response:
    return _render_tokens(request, services, FormState())


@router.post("")
def submit_new_token(request: Request, admin: Admin, services: AppServices, form: SubmittedForm) -> Response:
    if not re.fullmatch(TOKEN_NAME_PATTERN, form["name"]):
        form.errors["name"] = "Use 1 to 64 letters, digits and `_ . @ -`, and start with a letter or digit."
    with form.catch_errors():
        grant = NewToken.model_validate(
            {"name": form["name"], "scope": form["scope"], "tenant": form["tenant"] or None}
        )
        with form.catch_errors("tenant" if grant.scope == "admin" and grant.tenant else "name"):
            # Query first: a failure after the creation would lose the secret.
            is_unknown = bool(grant.tenant and not find_stored_values(services.db, "tenant", [grant.tenant], None))
            secret = services.tokens.create_token(grant.name, grant.scope, grant.tenant, admin.name)
            created = CreatedToken(**grant.model_dump(), token=secret)
            return _render_tokens(request, services, FormState(), created, is_tenant_unknown=is_unknown)
    return _render_tokens(request, services, form)


@router.get("/{name}")
def show_revocation_form(request: Request, _: Admin, services: AppServices, name: str) -> Response:
    return render_page(request, "token_revocation.html", form=FormState(), token=services.tokens.load_token(name))


@router.post("/{name}")
def submit_revocation(
    request: Request, admin: Admin, services: AppServices, form: SubmittedForm, name: str
) -> Response:
    token, reason = services.tokens.load_token(name), form.parse_reason()
    if name == admin.name and form["confirmed_name"] != name:
        form.errors["confirmed_name"] = "You are signed in with this token. To revoke it anyway, type its name."
    with form.catch_errors():
        if form["created_at"] != token.created_at.isoformat():
            raise UserError("The token was replaced by another one of the same name. Check it, and confirm again.")
    if form.errors:
        return render_page(request, "token_revocation.html", form=form, token=token)
    services.tokens.revoke_token(name, admin.name, reason)
    return build_redirect("/tokens", f"Revoked {name}.")


def _render_tokens(
    request: Request,
    services: Services,
    form: FormState,
    created: CreatedToken | None = None,
    *,
    is_tenant_unknown: bool = False,
) -> Response:
    page = _TOKENS.paginate_rows(request, services.tokens.list_tokens())
    return render_page(
        request, "tokens.html", form=form, page=page, created=created, is_tenant_unknown=is_tenant_unknown
    )
