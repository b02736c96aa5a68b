"""Patches that are applied when they become necessary, rather than when their library is imported."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from threading import RLock
from typing import Any

from tokenbook import faults


class LatePatches:
    def __init__(self, patches: Mapping[str, Callable[[Any], object]]) -> None:
        """`patches` maps `module:attribute.path` to a function from the attribute's value to its replacement."""
        self._pending = dict(patches)
        self._create_lock()
        os.register_at_fork(after_in_child=self._create_lock)  # another thread may have held it

    def _create_lock(self) -> None:
        self._lock = RLock()

    def patch_imported_modules(self) -> None:
        """Apply each patch once. Imports nothing and never raises."""
        with self._lock:
            for target, create_replacement in list(self._pending.items()):
                module_name, _, path = target.partition(":")
                if (module := sys.modules.get(module_name)) is None:
                    continue
                *owner_names, name = path.split(".")
                try:
                    owner = reduce(getattr, owner_names, module)
                    setattr(owner, name, create_replacement(getattr(owner, name)))
                    del self._pending[target]
                except Exception:
                    faults.log_warning(target, "%s cannot be patched, so this release may delay a refusal", target)
