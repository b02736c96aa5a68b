"""Builds the sign-in link.

The dashboard uses no cookie: a browser sends a host's cookies to every port, so other local servers would receive them.
The page stores the token in its origin's local storage, and sends it in the `Authorization` header.
"""

from urllib.parse import quote


def build_sign_in_link(url: str, token: str) -> str:
    """The token is in the fragment, which is sent in no request or Referer. The page removes it from the URL."""
    return f"{url.rstrip('/')}/#token={quote(token, safe='')}"
