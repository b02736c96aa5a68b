"""The gateway's own errors, in the format of the API that the client called."""

import re

from aiohttp import web
from pydantic_core import to_json

from tokenbook.dialects.values import Json


class GatewayError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Tokenbook gateway: {message}")
        self.status = status


# For each status: OpenAI's code, Anthropic's type, Google's status, and AWS's exception.
_ERROR_NAMES = frozendict(
    {
        400: ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT", "ValidationException"),
        401: ("authentication_error", "authentication_error", "UNAUTHENTICATED", "AccessDeniedException"),
        402: ("insufficient_quota", "billing_error", "RESOURCE_EXHAUSTED", "ServiceQuotaExceededException"),
        403: ("permission_error", "permission_error", "PERMISSION_DENIED", "AccessDeniedException"),
        404: ("not_found_error", "not_found_error", "NOT_FOUND", "ResourceNotFoundException"),
        413: ("request_too_large", "request_too_large", "INVALID_ARGUMENT", "ValidationException"),
    }
)
_SERVER_ERROR_NAMES = ("server_error", "api_error", "UNAVAILABLE", "ServiceUnavailableException")
# A provider may serve another provider's API, so the path takes precedence over the upstream's name.
_API_BY_PATH = (
    (re.compile(r"/v1/messages(?:/|$)|:(?:r|streamR)awPredict$"), "anthropic"),
    (re.compile(r":(?:g|streamG)enerateContent$"), "google"),
    (re.compile(r"/(?:completions|responses)$|/openai/"), "openai"),
    (re.compile(r"^/api/(?:chat|generate|embed|embeddings)$"), "ollama"),
)


def build_error_response(error: GatewayError, provider: str, target: str) -> web.Response:
    path, status, message = target.partition("?")[0], error.status, str(error)
    openai_code, anthropic_type, google_status, aws_exception = _ERROR_NAMES.get(status, _SERVER_ERROR_NAMES)
    headers = {"x-should-retry": "false"} if status < 500 else {}
    body: Json = {"message": message, "type": openai_code, "param": None, "code": openai_code}
    api = next((api for pattern, api in _API_BY_PATH if provider != "mistral" and pattern.search(path)), provider)
    match api:
        case "anthropic" | "anthropic-aws":
            body = {"type": "error", "error": {"type": anthropic_type, "message": message}}
        case "google":
            body = {"error": {"code": status, "message": message, "status": google_status}}
        case "aws":
            body, headers["x-amzn-errortype"] = {"message": message}, aws_exception
        case "cohere":
            body = {"message": message}
        case "mistral":
            body = {"object": "error", **body}
        case "ollama":
            body = {"error": message}
        case _:
            body = {"error": body}
    return web.Response(status=status, body=to_json(body), content_type="application/json", headers=headers)
