"""Patches each library when the application imports it, so that the tap imports none of them."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tokenbook.tap.guard import call_safely

_PATCHERS = frozendict(
    {
        "httpx": "httpx_transport",
        "httpx2": "httpx_transport",
        "aiohttp.client": "aiohttp_transport",
        "aiohttp": "aiohttp_websocket",
        "websockets.client": "websockets_protocol",
        "websockets.asyncio.client": "websockets_transport",
        "websockets.sync.client": "websockets_transport",
        "websockets.trio.client": "websockets_transport",
        "websockets.legacy.client": "websockets_legacy",
        "websocket._core": "websocket_client_transport",
        "httpx2.websockets._api": "httpx_websocket",
        "httpx_ws._api": "httpx_websocket",
        "botocore.endpoint": "botocore_transport",
        "requests.sessions": "requests_transport",
        "http.client": "http_client_transport",
        "urllib3.connection": "http_client_transport",
        "grpc._channel": "grpc_transport",
        "grpc.aio._channel": "grpc_aio_transport",
        "cohere.client": "cohere_pool",
        "anthropic._base_client": "refusals",
        "groq._base_client": "refusals",
        "openai._base_client": "refusals",
        "litellm": "litellm_errors",
        "litellm.rust_bridge.host.http_transport": "litellm_rust",
        "multiprocessing.spawn": "child_processes",
        "joblib.externals.loky.backend.spawn": "child_processes",
        "loky.backend.spawn": "child_processes",
        "agents.run": ".integrations.openai_agents",
        "langchain_core.tracers.context": ".integrations.langchain",
        "llama_index_instrumentation": ".integrations.llama_index",
        "pydantic_ai.agent": ".integrations.pydantic_ai",
    }
)
"""Maps a library module to the module whose `patch_module` function takes it. A leading dot is the parent package."""
_PATCHED_ATTRIBUTE = "_tokenbook_patched"


def install_import_hook() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    for name in _PATCHERS:
        if sys.modules.get(name) is not None:
            # `import_module` blocks while another thread is still importing the module.
            call_safely(_patch_module, name, import_module(name))


def _patch_module(name: str, module: ModuleType) -> None:
    patcher = import_module(f".{_PATCHERS[name]}", __package__)
    marker = object()
    if vars(module).setdefault(_PATCHED_ATTRIBUTE, marker) is marker:
        patcher.patch_module(module)


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PATCHERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _PatchingLoader(spec)  # type: ignore[assignment]
                return spec
        return None


class _PatchingLoader:
    """Replaces the real loader until the module is executed."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        call_safely(_patch_module, self._spec.name, module)


_FINDER = _PatchingFinder()
