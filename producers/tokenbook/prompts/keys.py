"""The key for the hashes in a profile. It is never sent; profiles are comparable only if they share it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

_API_KEY_HEADERS = (b"x-api-key", b"x-goog-api-key", b"api-key", b"authorization")
# Excludes placeholders, which can be guessed, and signatures and OAuth tokens, which change often.
_LONG_LIVED_SECRET = re.compile(rb"(?:Bearer )?(?!ya29\.|eyJ)(\S{32,})")


def extract_api_key(headers: Mapping[bytes, bytes]) -> bytes | None:
    """Return the provider's API key: every replica and restart of a service has it, and the ledger does not."""
    for name in _API_KEY_HEADERS:
        if match := _LONG_LIVED_SECRET.fullmatch(headers.get(name, b"")):
            return match[1]
    return None


def derive_hash_key(secret: bytes | None) -> bytes:
    key_material = os.fsencode(os.environ.get("TOKENBOOK_HASH_KEY", "").strip()) or secret or _load_machine_secret()
    return blake2b(key_material, digest_size=32, person=b"tokenbook prompt").digest()


@cache
def _load_machine_secret() -> bytes:
    """Load or create a secret in the user's state directory. If that is not writable, use a per-process secret."""
    new_secret = os.urandom(32)
    with suppress(OSError, RuntimeError):
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tokenbook-hash-key"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.urandom(8).hex()}")
            temporary_path.touch(0o600)
            temporary_path.write_bytes(new_secret)
            with suppress(FileExistsError):
                os.link(temporary_path, path)  # atomic, and the first process wins
            temporary_path.unlink()
        return path.read_bytes() or new_secret
    return new_secret
