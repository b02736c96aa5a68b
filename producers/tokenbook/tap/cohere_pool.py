"""Propagates the caller's tags to the thread pool from which Cohere's `embed` sends its batches."""

from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from types import ModuleType
from typing import Any

from tokenbook.tap.guard import call_safely


def patch_module(module: ModuleType) -> None:
    embed = module.Client.embed

    @wraps(embed)
    def call_embed_with_context(client: Any, *args: Any, **options: Any) -> Any:
        call_safely(_wrap_executor, client)
        return embed(client, *args, **options)

    module.Client.embed = call_embed_with_context


def _wrap_executor(client: Any) -> None:
    if not isinstance(client._executor, _ContextPropagatingExecutor):
        client._executor = _ContextPropagatingExecutor(client._executor)


class _ContextPropagatingExecutor:
    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_pool"), name)

    def map(self, function: Callable[..., Any], *iterables: Any, **options: Any) -> Any:
        context = copy_context()
        return self._pool.map(lambda *args: context.copy().run(function, *args), *iterables, **options)
