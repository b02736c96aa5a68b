"""Adds the routers to the app: all at once, or each on its first request. Importing all of them takes a second."""

from collections.abc import Iterable
from importlib import import_module

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

RESOURCES_BY_MODULE = frozendict(
    {
        "api.health": "",
        "api.usage": "usage",
        "api.events": "events",
        "api.runs": "runs",
        "api.traces": "traces",
        "api.run_findings": "runs",
        "api.ingest": "events",
        "api.tokens": "tokens",
        "api.rates": "rates",
        "api.billing": "bills reconciliation",
        "api.closing": "statements",
        "api.corrections": "corrections",
        "api.export": "export",
        "api.alerts": "alerts",
        "api.budgets": "budgets",
        "api.budget_state": "budgets",
        "api.metrics": "",
        "api.rag": "rag",
        "api.otlp": "traces logs metrics",
        "dashboard.routes": "",
        "api.maintenance": "dead-letters verify status probes",
        "api.owner": "sql",
    }
)
"""Each module that has a `router`, in the order of the API reference, with the `NAME`s of its paths `/v1/NAME/...`."""
_OWNER_MODULE = "api.owner"


def list_router_modules(*, for_owner: bool) -> list[str]:
    return [module for module in RESOURCES_BY_MODULE if for_owner or module != _OWNER_MODULE]


def include_routers(app: FastAPI, modules: Iterable[str]) -> None:
    for module in modules:
        app.include_router(import_module(f"tokenbook_console.{module}").router)


class LazyRoutersMiddleware:
    """Includes those of `modules` that list the request's resource, or all of them if no module lists it."""

    def __init__(self, app: ASGIApp, modules: list[str]) -> None:
        self._app = app
        self._modules = modules
        self._included: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        resource = scope["path"].removeprefix("/v1/").partition("/")[0]
        matches = [module for module in self._modules if resource in RESOURCES_BY_MODULE[module].split()]
        missing = [module for module in matches or self._modules if module not in self._included]
        include_routers(scope["app"], missing)
        self._included.update(missing)
        await self._app(scope, receive, send)
