"""Meters blocking gRPC calls below the stubs and interceptors, so existing channels and every retry are included.

The caller gets gRPC's own call objects. The tap observes a call's `_RPCState` while gRPC holds its lock, so an event is
emitted before the caller can see that the call has ended.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from tokenbook.tap import grpc_call
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.guard import call_safely, observe_safely, start_safely

_ENTRY_POINTS = (
    *(("_UnaryUnaryMultiCallable", "_blocking"), ("_UnaryUnaryMultiCallable", "future")),
    *(("_StreamUnaryMultiCallable", "_blocking"), ("_StreamUnaryMultiCallable", "future")),
    *(("_UnaryStreamMultiCallable", "__call__"), ("_SingleThreadedUnaryStreamMultiCallable", "__call__")),
    ("_StreamStreamMultiCallable", "__call__"),
)


def patch_module(module: ModuleType) -> None:
    handle_event = module._handle_event
    receive_operation = module.cygrpc.OperationType.receive_message
    module._RPCState._tokenbook_call = module._RPCState._tokenbook_response = None

    def observe_state(_: Attempt, state: Any) -> None:
        call = state._tokenbook_call
        if state.response is not None and state.response is not state._tokenbook_response:
            state._tokenbook_response = state.response
            call.on_message(state.response)
        if state.code is not None and (state.cancelled or receive_operation not in state.due):
            state._tokenbook_call = state._tokenbook_response = None
            call.on_status(state.code.value[0], state.details, state.initial_metadata, state.trailing_metadata)

    def observe_under_lock(state: Any) -> None:
        with state.condition:
            if call := state._tokenbook_call:
                observe_safely(observe_state, call.attempt, state)

    @wraps(handle_event)
    def handle_and_observe_event(event: Any, state: Any, *args: Any, **options: Any) -> Any:
        callbacks = handle_event(event, state, *args, **options)
        if state._tokenbook_call:
            observe_under_lock(state)
        return callbacks

    cancel, finalize = module._Rendezvous.cancel, module._Rendezvous.__del__

    @wraps(cancel)
    def cancel_and_observe(rendezvous: Any) -> Any:
        is_cancelled = cancel(rendezvous)
        observe_under_lock(rendezvous._state)
        return is_cancelled

    @wraps(finalize)
    def abandon_and_finalize(rendezvous: Any) -> None:
        with rendezvous._state.condition:
            if call := rendezvous._state._tokenbook_call:
                call_safely(call.attempt.abandon)
        finalize(rendezvous)

    vars(module)["_handle_event"] = handle_and_observe_event
    module._Rendezvous.cancel, module._Rendezvous.__del__ = cancel_and_observe, abandon_and_finalize
    for class_name, method_name in _ENTRY_POINTS:
        _patch_entry_point(getattr(module, class_name), method_name, observe_under_lock, module.grpc.RpcError)


def _patch_entry_point(
    cls: type, name: str, observe_under_lock: Callable[[Any], None], rpc_error: type[Exception]
) -> None:
    invoke = getattr(cls, name)
    has_request, is_streamed = not cls.__name__.startswith("_Stream"), name == "__call__"

    def start_call(stub_method: Any, args: tuple[Any, ...], options: dict[str, Any]) -> grpc_call.GrpcCall | None:
        if not grpc_call.is_billable(stub_method._method):
            return None
        arguments = dict(zip(("request", "timeout", "metadata"), args, strict=False)) | options
        request = arguments.get("request") if has_request else None
        target = stub_method._target  # not `_channel.target()`, which crashes the process if the channel is closed
        return grpc_call.start_call(
            stub_method._channel, target, stub_method._method, request, arguments.get("metadata"), is_streamed
        )

    def attach_call(_: Attempt, call: grpc_call.GrpcCall, result: Any) -> None:
        state = result[0] if name == "_blocking" else result._state
        state._tokenbook_call = call
        observe_under_lock(state)

    @wraps(invoke)
    def invoke_with_tap(stub_method: Any, *args: Any, **options: Any) -> Any:
        call = start_safely(start_call, stub_method, args, options)
        if call is None:
            return invoke(stub_method, *args, **options)
        try:
            result = invoke(stub_method, *args, **options)
        except rpc_error, TypeError, ValueError:  # an invalid request or invalid metadata, or a closed channel
            call_safely(call.attempt.finish, grpc_call.NOT_SENT)
            raise
        except BaseException as error:
            call_safely(call.attempt.fail, error)
            raise
        observe_safely(attach_call, call.attempt, call, result)
        return result

    setattr(cls, name, invoke_with_tap)
