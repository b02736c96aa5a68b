"""Connects a command to the API of a running console, or of a private console that it starts on the ledger."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Annotated, Any
from urllib.parse import quote

import typer
from pydantic import BaseModel, ValidationError
lazy import httpx2

from tokenbook_console.garbage_collection import resume_collections
from tokenbook_console.local import data_directory
from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_ledger.errors import UserError
lazy from tokenbook_console.local.private_console import start_private_console
lazy from tokenbook_console.local.settings import load_console_settings
lazy from tokenbook_schemas.rules import validate_http_url

# Without a timeout, Ctrl-C does not interrupt a read: polars installs a SIGINT handler that restarts `recv`.
_READ_TIMEOUT_SECONDS = 7 * 86_400
_HELP_PANEL = "Ledger connection (default: the running `tokenbook up`)"
_CONNECTION_OPTIONS = frozendict(
    data=Annotated[Path | None, typer.Option(help="A data directory of `tokenbook up`.", rich_help_panel=_HELP_PANEL)],
    url=Annotated[str | None, typer.Option(help="A console URL; needs TOKENBOOK_TOKEN.", rich_help_panel=_HELP_PANEL)],
    clickhouse=Annotated[str | None, typer.Option(help="A ClickHouse URL.", rich_help_panel=_HELP_PANEL)],
)


class ApiClient:
    """Methods parse the response as `result_type`, and raise `UserError` with the server's message."""

    def __init__(self, http: httpx2.Client) -> None:
        self._http = http

    def get[T: BaseModel](self, result_type: type[T], path: str, params: Any = None) -> T:
        return self.request(result_type, "GET", path, params=params)

    def post[T: BaseModel](self, result_type: type[T], path: str, json: Any = None, **options: Any) -> T:
        return self.request(result_type, "POST", path, json=json, **options)

    def request[T: BaseModel](self, result_type: type[T], method: str, path: str, **options: Any) -> T:
        with self.stream(method, path, **options) as response:
            return parse_result(result_type, response.read())

    @contextmanager
    def stream(self, method: str, path: str, params: Any = None, **options: Any) -> Iterator[httpx2.Response]:
        """Send a request without reading the body. `options` go to httpx2. Parameters that are None are omitted."""
        params = {name: value for name, value in (params or {}).items() if value is not None}
        try:
            with self._http.stream(method, path, params=params, **options) as response:
                if not response.is_success:
                    response.read()
                    is_json = response.headers.get("content-type") == "application/json"
                    detail = is_json and response.json().get("detail")
                    raise UserError(detail or f"The console responded with status {response.status_code}.")
                yield response
        except UnicodeEncodeError as error:
            raise UserError("An argument is not UTF-8 text.") from error
        except httpx2.InvalidURL as error:
            raise UserError(f"The request URL is invalid: {error}.") from error
        except httpx2.TransportError as error:
            raise UserError(f"The console at {self._http.base_url} did not respond: {error}") from error


def parse_result[T: BaseModel](result_type: type[T], body: str | bytes) -> T:
    """Unknown fields are accepted, because the console may be a later release than this CLI."""
    try:
        return result_type.model_validate_json(body, extra="allow")
    except ValidationError as error:
        message = f"The response is not a valid {result_type.__name__}. Check the console's URL and its release."
        raise UserError(message) from error


def quote_path_segment(text: str) -> str:
    """Percent-encode `text` as one path segment. Dots are encoded too, so that `..` is not resolved."""
    if not text:
        raise UserError("An id or name is empty.")
    return quote(os.fsencode(text), safe="").replace(".", "%2E")


@contextmanager
def open_upload_files(paths: Sequence[Path]) -> Iterator[Sequence[tuple[str, tuple[str, IO[bytes]]]]]:
    """Yield the `files` argument of an httpx2 request."""
    with ExitStack() as stack:
        try:
            parts = [("file", (path.name, stack.enter_context(path.open("rb")))) for path in paths]
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        yield parts


def inject_api_client(command: Callable[..., None], *, owner_only: bool = False) -> Callable[..., None]:
    """Replace the command's first parameter, an `ApiClient`, with the options that select a ledger."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        connection = {name: arguments.pop(name) for name in _CONNECTION_OPTIONS}
        with connect_api(**connection, owner_only=owner_only) as api:
            resume_collections()
            command(api, **arguments)

    _, *parameters = inspect.signature(command, eval_str=True).parameters.values()
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _CONNECTION_OPTIONS.items()
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


@contextmanager
def connect_api(
    data: Path | None, url: str | None, clickhouse: str | None, *, owner_only: bool = False
) -> Iterator[ApiClient]:
    """Any option overrides all environment variables. Within each, `data` overrides `url`, then `clickhouse`."""
    if not (data or url or clickhouse):
        settings = load_console_settings()
        data, url, clickhouse = settings.data, settings.url, settings.clickhouse
    directory = DataDirectory(data) if data else None
    with ExitStack() as stack:
        if url and not directory:
            url, token = url.strip(), load_console_settings().token.strip()
            _validate_url_and_token(url, token)
            if token and not owner_only:
                # Use a proxy only for HTTPS: it could read the token in plain HTTP, and cannot reach loopback.
                headers, allow_proxy = {"Authorization": f"Bearer {token}"}, url.startswith("https:")
                http = httpx2.Client(base_url=url, headers=headers, timeout=_build_timeout(), trust_env=allow_proxy)
                yield ApiClient(stack.enter_context(http))
                return
        if not directory and (url or not clickhouse):
            directory = _find_local_data_directory(url)
        if not directory and not clickhouse:
            raise UserError(
                "Free-form SQL is never served over TCP. Pass --data on the machine of `tokenbook up`, or --clickhouse."
                if owner_only
                else f"Set TOKENBOOK_TOKEN to a token for {url}."
            )
        if not directory or not directory.is_running():
            directory = stack.enter_context(start_private_console(directory, clickhouse))
        socket_path = stack.enter_context(directory.create_short_socket_path())
        transport = httpx2.HTTPTransport(uds=socket_path, verify=False)  # plain HTTP: this only skips loading the CAs
        http = httpx2.Client(base_url="http://local", transport=transport, timeout=_build_timeout())
        yield ApiClient(stack.enter_context(http))


def _build_timeout() -> httpx2.Timeout:
    return httpx2.Timeout(_READ_TIMEOUT_SECONDS, connect=10)


def _validate_url_and_token(url: str, token: str) -> None:
    """The error messages quote neither value, because both may contain a secret."""
    if not (token.isascii() and token.isprintable()):
        raise UserError("TOKENBOOK_TOKEN may contain only printable ASCII characters.")
    try:
        validate_http_url(url)
    except ValueError:
        raise UserError("The console's URL must look like https://tokenbook.example.com.") from None
    if set(url) & set("@?#"):
        raise UserError("The console's URL may contain no user name, password or query. Set TOKENBOOK_TOKEN.")


def _find_local_data_directory(url: str | None) -> DataDirectory | None:
    """Return the directory of the stack that serves `url`. Without `url`, of the running stack, or the default."""
    running = data_directory.list_running_data_directories()
    if url:
        url = url.rstrip("/").replace("//localhost", "//127.0.0.1")
        matches = (directory for directory in running if (stack := directory.read_addresses()) and stack.url == url)
        return next(matches, None)
    if len(running) > 1:
        paths = ", ".join(str(directory.path) for directory in running)
        raise UserError(f"Several stacks are running. Pass --data with one of: {paths}")
    return running[0] if running else data_directory.get_default_data_directory()
