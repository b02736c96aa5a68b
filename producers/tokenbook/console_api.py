"""Reads JSON from the console's API. It follows no redirect, and uses a proxy only for HTTPS."""

import encodings.idna  # noqa: F401  (otherwise the first connection imports it, which races with a fork)
import json
import urllib.request
from http.client import HTTPException
from typing import Any

TIMEOUT_SECONDS = 10.0
MAX_RESPONSE_BYTES = 32 << 20


class ConsoleApiError(Exception):
    """The message is an HTTP status or the name of an exception class."""


class ConsoleApi:
    def __init__(self, url: str, token: str) -> None:
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"}
        self._opener = urllib.request.OpenerDirector()
        if url.startswith("https:"):
            self._opener.add_handler(urllib.request.ProxyHandler())
            self._opener.add_handler(urllib.request.HTTPSHandler())
        else:
            self._opener.add_handler(urllib.request.HTTPHandler())

    def fetch_json(self, path: str, body: object = None, timeout_seconds: float = TIMEOUT_SECONDS) -> Any:
        """Send a GET request, or a POST request with `body` as JSON."""
        request = urllib.request.Request(self._url + path, headers=self._headers)
        if body is not None:
            request.data = json.dumps(body, separators=(",", ":")).encode()
            request.add_header("Content-Type", "application/json")
        try:
            with self._opener.open(request, timeout=timeout_seconds) as response:
                if response.status != 200:
                    raise ConsoleApiError(f"HTTP {response.status}")
                return json.loads(response.read(MAX_RESPONSE_BYTES))
        except (OSError, HTTPException, ValueError) as error:
            raise ConsoleApiError(type(getattr(error, "reason", error)).__name__) from None
