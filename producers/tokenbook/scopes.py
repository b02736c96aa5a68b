"""`tags` and `carry`: apply labels to a block, a function or a generator."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any, cast

from tokenbook import attribution
from tokenbook.attribution import Labels, Scope, normalize_labels, scope


class Tags:
    """A context manager and decorator. It is immutable, so it can be shared and re-entered."""

    __slots__ = ("_labels",)

    def __init__(self, labels: Labels) -> None:
        self._labels = labels

    def __enter__(self) -> None:
        scope.set(scope.get().create_child(self._labels, self))

    def __exit__(self, *exception: object) -> None:
        scope.set(scope.get().remove_owner(self))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function:
        return _wrap_function(function, lambda: scope.get().create_child(self._labels, self))


def tags(**labels: object) -> Tags:
    """Label the calls that start in the block or decorated function. Inner values override outer; None is ignored."""
    return Tags(normalize_labels(labels))


def carry[Work: Callable[..., Any] | Iterator[Any] | AsyncIterable[Any]](work: Work) -> Work:
    """Bind a function or an iterator to the current tags, wherever and whenever it runs."""
    bound_scope, tracker = scope.get(), attribution.run_tracker
    get_scope = tracker.bind_scope(bound_scope) if tracker else lambda: bound_scope
    if isinstance(work, AsyncIterable):
        return cast(Work, _wrap_async_generator(lambda: work, get_scope)())
    if isinstance(work, Iterator):
        return cast(Work, _iterate_in_scope(work, ResumableScope(get_scope())))
    if not callable(work):
        raise TypeError(f"carry() takes a function, an iterator or an async iterator, not {type(work).__name__}")
    return cast(Work, _wrap_function(work, get_scope))


class ResumableScope:
    """The scope of code that suspends and resumes: active during each step, and inactive between steps."""

    __slots__ = ("_outer_scope", "inner_scope")

    def __init__(self, inner_scope: Scope) -> None:
        self.inner_scope = inner_scope

    def __enter__(self) -> None:
        self._outer_scope = scope.get()
        scope.set(self.inner_scope)

    def __exit__(self, *exception: object) -> None:
        self.inner_scope = scope.get()
        scope.set(self._outer_scope)


def _wrap_function[Function: Callable[..., Any]](function: Function, get_scope: Callable[[], Scope]) -> Function:
    """Return a wrapper of the same kind as `function`, because frameworks inspect the kind to decide how to run it."""

    def call_in_scope(*args: Any, **kwargs: Any) -> Any:
        resumable_scope = ResumableScope(get_scope())
        with resumable_scope:
            result = function(*args, **kwargs)
        if inspect.isgenerator(result):
            return _iterate_in_scope(result, resumable_scope)
        if inspect.isasyncgen(result):
            return _wrap_async_generator(lambda: result, lambda: resumable_scope.inner_scope)()
        if inspect.iscoroutine(result):
            return _await_coroutine(result, resumable_scope)
        return result

    async def await_in_scope(*args: Any, **kwargs: Any) -> Any:
        with ResumableScope(get_scope()):
            return await function(*args, **kwargs)

    def yield_in_scope(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _iterate_in_scope(function(*args, **kwargs), ResumableScope(get_scope())))

    wrapper: Callable[..., Any] = call_in_scope
    if inspect.iscoroutinefunction(function):
        wrapper = await_in_scope
    elif inspect.isgeneratorfunction(function):
        wrapper = yield_in_scope
    elif inspect.isasyncgenfunction(function):
        wrapper = _wrap_async_generator(function, get_scope)
    return cast(Function, functools.wraps(function)(wrapper))


async def _await_coroutine(coroutine: Any, resumable_scope: ResumableScope) -> Any:
    with resumable_scope:
        return await coroutine


def _iterate_in_scope(source: Iterable[Any], resumable_scope: ResumableScope) -> Generator[Any, Any, Any]:
    generator = _delegate_iteration(source)
    resume: Callable[[Any], Any] = generator.send
    argument = None
    while True:
        try:
            with resumable_scope:
                item = resume(argument)
        except StopIteration as stop:
            return stop.value
        try:
            resume, argument = generator.send, (yield item)
        except BaseException as error:
            resume, argument = generator.throw, error


def _delegate_iteration(source: Any) -> Generator[Any, Any, Any]:
    return (yield from source)


def _wrap_async_generator(
    create_iterable: Callable[..., Any], get_scope: Callable[[], Scope]
) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def yield_in_scope(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        resumable_scope = ResumableScope(get_scope())
        iterator = aiter(create_iterable(*args, **kwargs))
        next_item = _start_without_asyncgen_hooks(iterator)
        while True:
            try:
                with resumable_scope:
                    item = await next_item
            except StopAsyncIteration:
                return
            try:
                sent_value = yield item
            except BaseException as error:
                if not hasattr(iterator, "athrow"):
                    raise
                next_item = iterator.athrow(error)
            else:
                next_item = anext(iterator) if sent_value is None else iterator.asend(sent_value)

    return yield_in_scope


def _start_without_asyncgen_hooks(iterator: Any) -> Awaitable[Any]:
    """Start `iterator` without the event loop's hooks, which would close it and its wrapper concurrently."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return cast(Awaitable[Any], anext(iterator))
    finally:
        sys.set_asyncgen_hooks(*hooks)
