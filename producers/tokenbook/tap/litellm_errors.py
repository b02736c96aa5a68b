"""Keeps LiteLLM from converting a `Refused` into one of its own exceptions, which it may retry."""

import sys
from functools import wraps
from types import ModuleType
from typing import Any

from tokenbook.refusal import Refused

_PATCHED_MODULES = ("litellm", "litellm.main", "litellm.litellm_core_utils.streaming_handler")
_MAX_CAUSE_DEPTH = 8


def patch_module(litellm: ModuleType) -> None:
    translate = sys.modules["litellm.main"].exception_type

    @wraps(translate)
    def translate_unless_refused(*args: Any, **options: Any) -> Any:
        return _find_refusal_cause(options.get("original_exception")) or translate(*args, **options)

    for name in _PATCHED_MODULES:
        if name in sys.modules:
            vars(sys.modules[name])["exception_type"] = translate_unless_refused


def _find_refusal_cause(error: object) -> Refused | None:
    """Return the `Refused` behind `error` if LiteLLM caught it. Ignore one whose `except` block made this call."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if isinstance(error, Refused):
            catching_module = error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
            return error if str(catching_module).startswith("litellm.") else None
        error = getattr(error, "__cause__", None) or getattr(error, "__context__", None)
    return None
