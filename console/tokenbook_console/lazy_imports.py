"""Makes a short command import only the modules that it uses.

`sys.set_lazy_imports` cannot be limited to some packages: its filter also makes the explicit `lazy` imports of all
other packages eager. This hook sets `__lazy_modules__` in each module of the server's packages instead.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import override

_PACKAGES = ("tokenbook_console", "tokenbook_ledger", "tokenbook_schemas", "tokenbook_stream")


def enable_lazy_imports() -> None:
    """Make the top-level imports of the modules in `_PACKAGES` lazy. None may be there only for its side effects."""
    sys.meta_path.insert(0, _LazyImportFinder())


class _AllModules:
    def __contains__(self, name: str) -> bool:
        return True


class _LazyImportLoader(SourceFileLoader):
    @override
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _AllModules()
        super().exec_module(module)


class _LazyImportFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name.partition(".")[0] in _PACKAGES else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _LazyImportLoader(name, spec.loader.path)
        return spec
