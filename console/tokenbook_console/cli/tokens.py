import sys
from typing import Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client, quote_path_segment
from tokenbook_console.terminal.output import FormatOption, OutputFormat, print_line, print_records
from tokenbook_ledger.access.results import CreatedToken, RevokedToken, Scope, StoredToken, TokenList

app = typer.Typer(help="Create, list and revoke API tokens.", no_args_is_help=True)
_TENANT_HELP = "Restrict a read token to this tenant's rows, or fix an ingest token's tenant at the gateway."


@app.command("create")
@inject_api_client
def create_token(
    api: ApiClient,
    name: str,
    scope: Annotated[Scope, typer.Option()],
    tenant: Annotated[str | None, typer.Option(help=_TENANT_HELP)] = None,
) -> None:
    """Create a token, and print its secret."""
    print_line(api.post(CreatedToken, "/v1/tokens", {"name": name, "scope": scope, "tenant": tenant}).token)
    print("Save the secret now: it cannot be shown again.", file=sys.stderr)


@app.command("list")
@inject_api_client
def list_tokens(api: ApiClient, output_format: FormatOption = OutputFormat.table) -> None:
    """List the tokens, without their secrets."""
    result = api.get(TokenList, "/v1/tokens")
    print_records(result, result.tokens, list(StoredToken.model_fields), output_format)


@app.command("revoke")
@inject_api_client
def revoke_token(
    api: ApiClient, name: str, reason: Annotated[str | None, typer.Option(help="Recorded in the audit log.")] = None
) -> None:
    """Revoke a token."""
    api.request(RevokedToken, "DELETE", f"/v1/tokens/{quote_path_segment(name)}", params={"reason": reason})
    print_line(f"Revoked {name}.")
