"""`tokenbook gateway`: runs the metering reverse proxy."""

import argparse
import asyncio
import ipaddress
import logging
import resource
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec

lazy import uvloop

from tokenbook import attribution, budgets, delivery, settings, tap
from tokenbook.commands.options import add_destination_arguments, resolve_cli_settings
from tokenbook.delivery.termination import DUPLICATE_SIGNAL_SECONDS
from tokenbook.dialects import hosts, routes
from tokenbook.prompts import sampling
from tokenbook.tap import coverage
lazy from tokenbook.gateway.access import TokenChecker
lazy from tokenbook.gateway.dispatcher import Dispatcher
lazy from tokenbook.gateway.server import GatewayServer
lazy from tokenbook.gateway.upstreams import DEFAULT_UPSTREAMS, Upstream, resolve_upstreams

DEFAULT_PORT = 8712


def main(argv: list[str]) -> int:
    parser = _build_parser()
    options = parser.parse_args(argv)
    if not all(map(find_spec, ("aiohttp", "brotli", "uvloop"))):
        parser.exit(2, "The gateway needs tokenbook[gateway]: in a checkout, pip install '.[gateway]'\n")
    if not options.drain_timeout >= 0:
        parser.error(f"--drain-timeout must be 0 or more seconds, not {options.drain_timeout:g}")
    delivery_settings = resolve_cli_settings(parser, options)
    logging.basicConfig(format="%(message)s")
    try:
        upstreams = resolve_upstreams(options.upstream)
        console_url = options.url or settings.read_variable("URL")
        console_url = console_url and settings.resolve_settings(url=console_url).url
        tap.configure_free_endpoints()
        sampling.configure_sampling()
        budgets.configure_budgets(enforce=options.enforce_budgets, url=console_url)
        listening_socket = _bind_socket(options.host, options.port)
    except ValueError as error:
        parser.error(str(error))
    requires_token = options.require_token or not ipaddress.ip_address(listening_socket.getsockname()[0]).is_loopback
    if requires_token and not (console_url or delivery_settings.token):
        parser.error(
            f"callers of a gateway on {options.host} must send an ingest token. Set TOKENBOOK_URL to the console that"
            " checks their tokens, or TOKENBOOK_TOKEN to one token that they all send"
        )
    tokens = TokenChecker(console_url, delivery_settings.token) if console_url or requires_token else None
    service = options.service or settings.read_variable("SERVICE") or "gateway"
    attribution.set_default_labels(service, options.environment)
    coverage.all_clients_metered = False  # under `tokenbook run`, the tap would also meter the forwarded requests
    delivery.flushes_before_host_handler = False
    delivery.start_delivery(delivery_settings)
    _raise_open_file_limit()
    _print_warnings(upstreams)
    print(f"Sending events to {delivery_settings.destination}")
    uvloop.run(_serve_until_signal(listening_socket, upstreams, tokens, requires_token, options.drain_timeout))
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenbook gateway",
        description="Meter clients in any language. A request to /NAME/rest is forwarded to the upstream NAME.",
    )
    parser.add_argument("--host", default="127.0.0.1", help="other than on loopback, callers need an ingest token")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help=f"default: {DEFAULT_PORT}")
    upstream_help = "add or replace an upstream; NAME is the provider that bills (TOKENBOOK_GATEWAY_UPSTREAMS)"
    parser.add_argument("--upstream", action="append", default=[], metavar="NAME=URL", help=upstream_help)
    parser.add_argument("--require-token", action="store_true", help="also on loopback, as behind a local proxy")
    budget_help = "refuse calls whose budget is spent (TOKENBOOK_ENFORCE_BUDGETS)"
    parser.add_argument("--enforce-budgets", action="store_true", default=None, help=budget_help)
    drain_help = "after SIGTERM, wait this long for calls in flight (default: 60)"
    parser.add_argument("--drain-timeout", type=float, default=60, metavar="SECONDS", help=drain_help)
    parser.add_argument("--service", help="the service of calls that name none (TOKENBOOK_SERVICE; default: gateway)")
    parser.add_argument("--environment", help="the environment of calls that name none (TOKENBOOK_ENVIRONMENT)")
    add_destination_arguments(parser)
    return parser


def _bind_socket(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, not {port}")
    try:
        return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise ValueError(f"cannot listen on --host {host} --port {port}: {reason}") from None


def _raise_open_file_limit() -> None:
    """Each stream has two sockets, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _print_warnings(upstreams: Mapping[str, Upstream]) -> None:
    for upstream in upstreams.values():
        host_provider = hosts.find_provider(upstream.host, f"{upstream.base_path}/")
        if host_provider not in (None, upstream.host, upstream.provider):
            message = f"{upstream.host} belongs to {host_provider}, but its calls are priced as {upstream.provider}"
            print(f"Warning: {message}. Name the upstream {host_provider} or {host_provider}@ACCOUNT.", file=sys.stderr)


async def _serve_until_signal(
    listening_socket: socket.socket,
    upstreams: Mapping[str, Upstream],
    tokens: TokenChecker | None,
    requires_token: bool,
    drain_timeout: float,
) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, signals.put_nowait, None)
    url = "http://" + routes.format_address(*listening_socket.getsockname()[:2])
    server = GatewayServer(Dispatcher(upstreams, tokens, requires_token=requires_token))
    await server.start(listening_socket)
    for name, upstream in upstreams.items():
        if str(upstream.url) != DEFAULT_UPSTREAMS.get(name):
            print(f"{url}/{upstream.name} forwards to {upstream.url}")
    print(f"The gateway is listening on {url}. OpenAI's base URL is {url}/openai/v1", flush=True)
    await signals.get()
    if server.request_count:
        print(f"Waiting up to {drain_timeout:g} s for {server.request_count:,} requests in flight", flush=True)
    tasks = [asyncio.create_task(server.drain_requests()), asyncio.create_task(_wait_for_repeated_signal(signals))]
    await asyncio.wait(tasks, timeout=drain_timeout, return_when=asyncio.FIRST_COMPLETED)
    await server.close()


async def _wait_for_repeated_signal(signals: asyncio.Queue[None]) -> None:
    await asyncio.sleep(DUPLICATE_SIGNAL_SECONDS)
    while not signals.empty():
        signals.get_nowait()
    await signals.get()
