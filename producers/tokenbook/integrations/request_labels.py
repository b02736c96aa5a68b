"""Builds the scope of one request for the ASGI and WSGI middleware."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenbook import faults
from tokenbook.attribution import merge_labels, normalize_labels, scope
from tokenbook.scopes import ResumableScope

type TagsCallback = Callable[[Any], Mapping[str, object] | None]


def create_request_scope(
    middleware: object, header_labels: Mapping[str, object], get_tags: TagsCallback | None, request: object
) -> ResumableScope:
    labels = normalize_labels(header_labels)
    if get_tags:
        try:
            labels = merge_labels(labels, normalize_labels(get_tags(request) or {}))
        except Exception:
            faults.report_exception("the middleware's tags function")
    # A server may start a request in the context of the previous one on its connection. Exclude that request's tags.
    base_scope = current_scope = scope.get()
    while current_scope.parent:
        if current_scope.owner is middleware:
            base_scope = current_scope.parent
        current_scope = current_scope.parent
    return ResumableScope(base_scope.create_child(labels, middleware))
