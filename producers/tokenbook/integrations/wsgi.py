"""Tags every call made for a WSGI request, including those made while its body streams."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tokenbook.integrations.request_labels import TagsCallback, create_request_scope
from tokenbook.scopes import ResumableScope

type App = Callable[..., Iterable[bytes]]


class WSGIMiddleware:
    """`headers` maps tag names to request header names. `tags` takes the WSGI environ and returns additional tags."""

    def __init__(self, app: App, *, headers: Mapping[str, str] | None = None, tags: TagsCallback | None = None) -> None:
        self.app = app
        self._headers = {tag: "HTTP_" + header.upper().replace("-", "_") for tag, header in (headers or {}).items()}
        self._tags = tags

    def __call__(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        # WSGI decodes header bytes as Latin-1, but clients send UTF-8.
        labels = {tag: environ.get(key, "").encode("latin-1", "replace") for tag, key in self._headers.items()}
        request_scope = create_request_scope(self, labels, self._tags, environ)
        with request_scope:
            body = self.app(environ, start_response)
        file_wrapper = environ.get("wsgi.file_wrapper")
        if type(body) in (list, tuple, file_wrapper):  # servers optimize these types, and they run no application code
            return body
        return _ScopedResponseBody(body, request_scope)


class _ScopedResponseBody(Iterator[bytes]):
    def __init__(self, body: Iterable[bytes], request_scope: ResumableScope) -> None:
        self._body = body
        self._scope = request_scope
        self._chunks: Iterator[bytes] | None = None

    def __next__(self) -> bytes:
        with self._scope:
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks)

    def close(self) -> None:
        if hasattr(self._body, "close"):
            with self._scope:
                self._body.close()
