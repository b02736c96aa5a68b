"""`RunLimit`: starts a new `Run` for each `with` block, and for each call of a decorated function."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, suppress
from decimal import Decimal
from functools import wraps
from typing import Any, cast

from tokenbook import attribution, delivery, estimates, faults
from tokenbook.estimates.preflight import Pricer, parse_usd, validate_pricer
from tokenbook.estimates.run_threads import patch_threads
from tokenbook.estimates.runs import Run
from tokenbook.prompts import sampling
from tokenbook.scopes import Tags
lazy from tokenbook.estimates.list_prices import load_list_pricer

_isolate_scope = Tags({})
"""Keeps the blocks that a generator opens from applying to its consumer."""


class RunLimit:
    """It is immutable, so it can be shared and re-entered."""

    def __init__(self, max_usd: Decimal | float | str | None, max_calls: int | None, pricer: Pricer | None) -> None:
        if max_usd is None and max_calls is None:
            raise ValueError("limit_run() needs max_usd or max_calls")
        if max_calls is not None and not (type(max_calls) is int and max_calls >= 0):
            raise ValueError(f"max_calls must be a non-negative integer, not {max_calls!r}")
        validate_pricer(pricer)
        self._max_usd = None if max_usd is None else parse_usd("max_usd", max_usd)
        self._max_calls = max_calls
        self._pricer = load_list_pricer() if pricer is None and max_usd is not None else pricer
        patch_threads()
        estimates.in_use = True

    def __enter__(self) -> Run:
        run = self._create_run()
        run.__enter__()
        return run

    def __exit__(self, *exception: object) -> None:
        for run in attribution.scope.get().iter_owners():
            if isinstance(run, Run) and run.owner is self:
                return run.__exit__(*exception)
        faults.log_warning("run scope", "a limit_run block ended in another context; decorate its generator instead")
        return None

    async def __aenter__(self) -> Run:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__(*exception)

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Return a wrapper of the same kind as `function`, because frameworks inspect the kind."""

        def call_in_run(*args: Any, **kwargs: Any) -> Any:
            run = self._create_run()
            with run:
                result = function(*args, **kwargs)
            if inspect.iscoroutine(result):
                return _await_in_run(run, result)
            if inspect.isgenerator(result):
                return _isolate_scope(_wrap_generator(lambda: result, lambda: run))()
            if inspect.isasyncgen(result):
                return _isolate_scope(_wrap_async_generator(lambda: result, lambda: run))()
            return result

        async def await_in_run(*args: Any, **kwargs: Any) -> Any:
            with self._create_run():
                return await function(*args, **kwargs)

        wrapper: Callable[..., Any] = call_in_run
        if inspect.iscoroutinefunction(function):
            wrapper = await_in_run
        elif inspect.isgeneratorfunction(function):
            wrapper = _isolate_scope(_wrap_generator(function, self._create_run))
        elif inspect.isasyncgenfunction(function):
            wrapper = _isolate_scope(_wrap_async_generator(function, self._create_run))
        return cast(Function, wraps(function)(wrapper))

    def _create_run(self) -> Run:
        if not (delivery.is_active() or sampling.configured):  # `wrap` configures sampling, but not delivery
            faults.log_warning("run metering", "limit_run applies only to metered clients; call tokenbook.init() first")
        return Run(self, self._max_usd, self._max_calls, self._pricer)


async def _await_in_run(run: Run, awaitable: Awaitable[Any]) -> Any:
    with run:
        return await awaitable


def _wrap_generator(create_generator: Callable[..., Any], get_run: Callable[[], Run]) -> Callable[..., Any]:
    def yield_in_run(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with get_run():
            return (yield from create_generator(*args, **kwargs))

    return yield_in_run


def _wrap_async_generator(create_generator: Callable[..., Any], get_run: Callable[[], Run]) -> Callable[..., Any]:
    async def yield_in_run(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with get_run(), suppress(StopAsyncIteration):
            async with aclosing(create_generator(*args, **kwargs)) as generator:
                item = await anext(generator)
                while True:
                    try:
                        sent_value = yield item
                    except Exception as error:
                        item = await generator.athrow(error)
                    else:
                        item = await generator.asend(sent_value)

    return yield_in_run
