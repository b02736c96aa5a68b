"""A consumer's position in the feed, and its text form. It has nothing that depends on another tenant's events."""

import base64
import zlib
from datetime import datetime
from typing import Literal, Self
from uuid import UUID

import msgspec

from tokenbook_ledger.errors import UserError

START_CURSOR = "start"
_CHECKSUM_BYTES = 4


class EntryKey(msgspec.Struct, frozen=True, array_like=True):
    """The sort key of an entry within its batch."""

    ts: datetime
    event_id: UUID
    sign: Literal[1, -1]


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    ledger_id: str
    selection_digest: str
    """Identifies the filters, the period and the token's tenant."""
    retention_cutoff: datetime
    """The ledger's cutoff at the consumer's first request. The consumer reads no earlier event."""
    batch_id: str = ""
    """The last batch that was read, wholly or in part. Empty before the first."""
    last_key: EntryKey | None = None
    """The last entry that was read, if the batch may have more."""

    def encode(self) -> str:
        payload = msgspec.msgpack.encode(self)
        return base64.urlsafe_b64encode(_compute_checksum(payload) + payload).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> Self:
        """Raise `UserError` unless `encode` returned `text`."""
        try:
            data = base64.urlsafe_b64decode(f"{text}==")
            if data[:_CHECKSUM_BYTES] == _compute_checksum(payload := data[_CHECKSUM_BYTES:]):
                return msgspec.msgpack.decode(payload, type=cls)
        except ValueError, msgspec.DecodeError:
            pass
        raise UserError(f"`cursor` is not valid. Send `{START_CURSOR}`, or the `next_cursor` of a response unchanged.")


def _compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)
