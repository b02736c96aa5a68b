"""Meters botocore's calls to model services. `Endpoint._do_get_response` runs once per attempt, after signing."""

from dataclasses import replace
from functools import partial, wraps
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from tokenbook.dialects.providers import bedrock
from tokenbook.tap import admission, nesting
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.encoding import encode_body, encode_headers
from tokenbook.tap.guard import call_safely, observe_safely, start_safely
from tokenbook.tap.outcome import BODY_READ
from tokenbook.tap.urllib3_tee import RawTee

_METERED_SERVICE_PREFIXES = ("bedrock", "nova-act", "sagemaker-runtime")


def patch_module(module: ModuleType) -> None:
    get_response = module.Endpoint._do_get_response

    @wraps(get_response)
    def get_metered_response(endpoint: Any, request: Any, operation: Any, *args: Any, **options: Any) -> Any:
        attempt = start_safely(_start_attempt, endpoint, request, operation)
        if attempt is None:
            return get_response(endpoint, request, operation, *args, **options)
        send = call_safely(nesting.open_send, attempt)
        try:
            result = get_response(endpoint, request, operation, *args, **options)
        except BaseException as error:
            call_safely(attempt.fail, error)
            raise
        finally:
            if send:
                call_safely(send.close)
        if send:
            call_safely(send.enable_duplicate_check, attempt)
        observe_safely(_observe_response, attempt, operation, result)
        return result

    module.Endpoint._do_get_response = get_metered_response


def _start_attempt(endpoint: Any, request: Any, operation: Any) -> Attempt | None:
    if not operation.service_model.service_name.startswith(_METERED_SERVICE_PREFIXES):
        return None
    url, get_headers = urlsplit(request.url), partial(encode_headers, request.headers)
    resolved = admission.resolve_route(endpoint, request.method, url.hostname or "", url.port, url.path, get_headers)
    if resolved is None:
        return None
    route, account = resolved
    if not route.is_model_server:
        route = replace(route, is_model_server=True)
    return admission.start_attempt(route, account, get_headers, encode_body(request.body))


def _observe_response(attempt: Attempt, operation: Any, result: Any) -> None:
    success, error = result
    if error is not None:
        attempt.fail(error)
        return
    response, parsed = success
    headers = encode_headers(response.headers)
    attempt.on_response_headers(response.status_code, headers)
    unread_streams = [value for value in parsed.values() if hasattr(value, "_raw_stream")]
    settings = attempt.response_state.request
    if not unread_streams:
        attempt.finish_with_body(response.content)
    elif not operation.has_event_stream_output and bedrock.has_complete_usage_headers(settings, attempt.body, headers):
        attempt.finish(BODY_READ)
    else:
        unread_streams[0]._raw_stream = RawTee(unread_streams[0]._raw_stream, attempt)
