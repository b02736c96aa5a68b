"""Meters `grpc.aio` calls below the stubs and interceptors. The caller gets gRPC's own call objects."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from time import monotonic
from types import ModuleType
from typing import Any

from tokenbook.budgets import BudgetPending
from tokenbook.tap import grpc_aio_waits, grpc_call, nesting
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.guard import call_safely, observe_safely, resume_start, start_without_wait

_CALL_SHAPES = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
_ABANDONED_AFTER_SECONDS = 60
"""gRPC never collects an open stream, so an abandoned one ends only at its deadline or when the channel closes."""


@dataclass(slots=True)
class _LatestAttempt:
    attempt: Attempt | None


_latest: ContextVar[_LatestAttempt | None] = ContextVar("tokenbook_grpc_attempt", default=None)
"""Interceptors start a call in a task of their own. This shared object lets the caller's retry find that attempt."""


def patch_module(module: ModuleType) -> None:
    for shape in _CALL_SHAPES:
        _patch_stub_method(getattr(module, f"{shape}MultiCallable"))
        call_class = getattr(module, f"{shape}Call")
        _patch_constructor(call_class, shape.startswith("Unary"), shape.endswith("Stream"))


def _patch_stub_method(cls: Any) -> None:
    invoke = cls.__call__

    def set_latest_attempt(stub_method: Any) -> None:
        if grpc_call.is_billable(stub_method._method):
            previous = _latest.get()
            _latest.set(_LatestAttempt(previous.attempt if previous else None))

    @wraps(invoke)
    def invoke_with_latest_attempt(stub_method: Any, *args: Any, **options: Any) -> Any:
        call_safely(set_latest_attempt, stub_method)
        return invoke(stub_method, *args, **options)

    cls.__call__ = invoke_with_latest_attempt


def _patch_constructor(cls: Any, has_request: bool, is_streamed: bool) -> None:
    initialize = cls.__init__

    def start_call(args: tuple[Any, ...]) -> grpc_call.GrpcCall | None:
        request, _, metadata, _, _, cython_channel, method = args[:7]
        if not grpc_call.is_billable(method):
            return None
        latest = _latest.get() or _LatestAttempt(None)
        if latest.attempt and latest.attempt.failure:
            nesting.latest_attempt.set(latest.attempt)
        target = getattr(cython_channel, "target", b"")
        call = grpc_call.start_call(
            cython_channel, target, method, request if has_request else None, metadata, is_streamed
        )
        latest.attempt = call.attempt if call else None
        return call

    async def resume_call(pending: BudgetPending, aio_call: Any, args: tuple[Any, ...]) -> None:
        if call := await resume_start(pending, start_call, args):
            observe_safely(_attach_observer, call.attempt, call, aio_call, is_streamed)

    @wraps(initialize)
    def initialize_with_tap(aio_call: Any, *args: Any, **options: Any) -> None:
        call = None
        try:
            call = start_without_wait(start_call, args)
        except BudgetPending as pending:
            grpc_aio_waits.start_rpc_after_wait(aio_call, partial(resume_call, pending, aio_call, args))
        if call is None:
            initialize(aio_call, *args, **options)
            return
        try:
            initialize(aio_call, *args, **options)
        except BaseException:  # such as for a closed channel
            call_safely(call.attempt.finish, grpc_call.NOT_SENT)
            raise
        observe_safely(_attach_observer, call.attempt, call, aio_call, is_streamed)

    cls.__init__ = initialize_with_tap
    if is_streamed:
        cls._tokenbook_observer = None
        cls._read = _wrap_read(cls._read)


def _wrap_read(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    async def read_and_observe(aio_call: Any, observer: _Observer) -> Any:
        observer.is_response_pending = True
        try:
            return await read(aio_call)
        finally:
            observer.on_read_finished()

    @wraps(read)
    def select_read(aio_call: Any) -> Any:
        observer = aio_call._tokenbook_observer
        return read_and_observe(aio_call, observer) if observer else read(aio_call)

    return select_read


def _attach_observer(_: Attempt, call: grpc_call.GrpcCall, aio_call: Any, is_streamed: bool) -> None:
    observer = aio_call._tokenbook_observer = _Observer(call, aio_call, is_streamed)
    aio_call._response_deserializer = observer.deserialize_response
    aio_call._cython_call.add_done_callback(observer.observe_status)


class _Observer:
    """Does not reference the Python call object, whose finalizer cancels the call."""

    def __init__(self, call: grpc_call.GrpcCall, aio_call: Any, is_streamed: bool) -> None:
        self._call = call
        self._cython_call = aio_call._cython_call
        self._deserialize = aio_call._response_deserializer
        self._is_streamed = is_streamed
        self.is_response_pending = not is_streamed
        """Status OK can arrive before the last response is deserialized."""
        self._last_read_at = monotonic()

    def deserialize_response(self, data: bytes) -> Any:
        try:
            response = self._deserialize(data) if self._deserialize else data
        except BaseException:
            call_safely(self._call.attempt.finish_unreadable)
            raise
        call_safely(self._call.on_message, response)
        if not self._is_streamed:
            self.on_read_finished()
        return response

    def on_read_finished(self) -> None:
        self.is_response_pending, self._last_read_at = False, monotonic()
        self.observe_status()

    def observe_status(self) -> None:
        observe_safely(self._report_status, self._call.attempt)

    def _report_status(self, attempt: Attempt) -> None:
        cython_call = self._cython_call
        if not cython_call.done() or (self.is_response_pending and cython_call.is_ok()):
            return
        is_idle = not self.is_response_pending and monotonic() - self._last_read_at > _ABANDONED_AFTER_SECONDS
        if is_idle and not cython_call.is_ok():
            attempt.abandon()
        else:
            status, initial_metadata = cython_call._status, cython_call._initial_metadata
            self._call.on_status(status.code(), status.details(), initial_metadata, status.trailing_metadata())
