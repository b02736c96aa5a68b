"""Reads a failed call's status fields. An error message is never read, because it can quote the prompt."""

import re

from tokenbook.dialects.values import EventFields
from tokenbook_console.otlp.attributes import get_int, get_string
from tokenbook_console.otlp.wire import Attributes

_ERROR_CLASS_PATTERN = re.compile(r"(?:[\w.]{1,200}\.)?(\w{1,64})")
_CANCELLATION_ERROR_TYPES = ("CancelledError", "GeneratorExit", "KeyboardInterrupt", "AbortError", "APIUserAbortError")
_HTTP_STATUS_NAMES = ("http.response.status_code", "status_code", "litellm.provider.error.code", "error.type")
_HTTP_STATUS_BY_ERROR_TYPE = frozendict(
    BadRequestError=400,
    ModelRequestRejectedError=400,
    AuthenticationError=401,
    PermissionDeniedError=403,
    NotFoundError=404,
    UnprocessableEntityError=422,
    RateLimitError=429,
)


def extract_error_fields(attributes: Attributes) -> EventFields:
    match = _ERROR_CLASS_PATTERN.fullmatch(get_string(attributes, "error.type", "exception.type") or "")
    error_type = match[1] if match else None
    http_status = get_int(attributes, *_HTTP_STATUS_NAMES) or _HTTP_STATUS_BY_ERROR_TYPE.get(error_type or "")
    return {
        "status": "cancelled" if error_type in _CANCELLATION_ERROR_TYPES else "error",
        "error_type": error_type,
        "http_status": http_status if http_status and 100 <= http_status < 600 else None,
    }
