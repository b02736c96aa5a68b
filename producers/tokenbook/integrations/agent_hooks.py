"""Attaches an adapter's code to an agent framework, without changing its arguments, results or exceptions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tokenbook import faults
from tokenbook.integrations.agent_frames import FAULT_SUBJECT, Frame, enter_frame, exit_frame


def guard_hook[**Parameters, Result](hook: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """Decorate code that reads a framework's objects, so that a change in them costs only the labels."""

    @functools.wraps(hook)
    def call_safely(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        try:
            return hook(*args, **kwargs)
        except Exception:
            faults.report_exception(FAULT_SUBJECT)
            return None

    return call_safely


def run_method_in_frame(owner: type, name: str, create_frame: Callable[..., Frame | None]) -> None:
    """Patch a method to run in the frame that `create_frame` returns for the same arguments."""
    method, create_frame_safely = getattr(owner, name), guard_hook(create_frame)

    def call_in_frame(*args: Any, **kwargs: Any) -> Any:
        if frame := create_frame_safely(*args, **kwargs):
            enter_frame(frame)
        try:
            return method(*args, **kwargs)
        finally:
            if frame:
                exit_frame(frame)

    async def await_in_frame(*args: Any, **kwargs: Any) -> Any:
        if frame := create_frame_safely(*args, **kwargs):
            enter_frame(frame)
        try:
            return await method(*args, **kwargs)
        finally:
            if frame:
                exit_frame(frame)

    setattr(
        owner, name, functools.wraps(method)(await_in_frame if inspect.iscoroutinefunction(method) else call_in_frame)
    )


def observe_method(owner: type, name: str, observe: Callable[..., None]) -> None:
    """Patch a method or class method to pass its result, and then its arguments, to `observe`."""
    attribute, observe_safely = inspect.getattr_static(owner, name), guard_hook(observe)
    method = attribute.__func__ if isinstance(attribute, classmethod) else attribute
    if not inspect.isfunction(method):
        raise TypeError(f"{name} is not a method")

    def call_and_observe(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        observe_safely(result, *args, **kwargs)
        return result

    async def await_and_observe(*args: Any, **kwargs: Any) -> Any:
        result = await method(*args, **kwargs)
        observe_safely(result, *args, **kwargs)
        return result

    wrapper = functools.wraps(method)(await_and_observe if inspect.iscoroutinefunction(method) else call_and_observe)
    setattr(owner, name, wrapper if method is attribute else classmethod(wrapper))
