"""What producers and the console must agree on in `POST /v1/budgets/state`. Amounts are integers in 10^-9 dollars."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Self

type Scope = tuple[str | None, str | None, str | None]
"""The values of `SCOPE_FIELDS`. A value is None if the scope's budgets do not set that field."""

SCOPE_FIELDS = ("tenant", "feature", "user_id")
RATE_KEY_FIELDS = (
    "provider",
    "model",
    "requested_model",
    "service_tier",
    "speed",
    "region",
    "account",
    "price_context",
)
NANOUSD_PER_USD = 10**9
MAX_NANOUSD = 10**18
MAX_SCOPES_PER_REQUEST = 500
MAX_RATES_PER_REQUEST = 50
LEASE_SECONDS = 30.0
"""How long a process may use a grant, from when it sent the request."""

_FILTER_BITS = 2**18
_HASH_COUNT = 3


class ScopeFilter:
    """A salted Bloom filter of 32 KiB. With 20,000 scopes, it has 1% false positives."""

    def __init__(self, salt: str, bits: bytes) -> None:
        self.salt = salt
        self._bits = bits

    @classmethod
    def from_scopes(cls, salt: str, scopes: Iterable[Scope]) -> Self:
        bits = bytearray(_FILTER_BITS // 8)
        for scope in scopes:
            for index in _iter_bit_indices(salt, scope):
                bits[index >> 3] |= 1 << (index & 7)
        return cls(salt, bytes(bits))

    @classmethod
    def decode(cls, salt: str, text: str) -> Self:
        return cls(salt, zlib.decompress(b64decode(text)))

    def encode(self) -> str:
        return b64encode(zlib.compress(self._bits)).decode()

    def __contains__(self, scope: Scope) -> bool:
        return all(self._bits[index >> 3] >> (index & 7) & 1 for index in _iter_bit_indices(self.salt, scope))


def hash_scope(scope: Scope, salt: str = "") -> int:
    """Return a 64-bit hash."""
    return int.from_bytes(blake2b(json.dumps(scope).encode(), digest_size=8, key=salt.encode()).digest())


def _iter_bit_indices(salt: str, scope: Scope) -> Iterator[int]:
    digest = hash_scope(scope, salt)
    for _ in range(_HASH_COUNT):
        digest, index = divmod(digest, _FILTER_BITS)
        yield index
