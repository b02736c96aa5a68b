"""Makes LiteLLM send Messages requests with its Python client, because the tap cannot see its Rust client."""

from functools import wraps
from types import ModuleType
from typing import Any

from tokenbook import delivery
from tokenbook.tap import coverage


def patch_module(module: ModuleType) -> None:
    sends_through_python = module.sends_through_python

    @wraps(sends_through_python)
    def select_python_if_metered(*args: Any, **options: Any) -> Any:
        return (coverage.all_clients_metered and delivery.is_active()) or sends_through_python(*args, **options)

    vars(module)["sends_through_python"] = select_python_if_metered
