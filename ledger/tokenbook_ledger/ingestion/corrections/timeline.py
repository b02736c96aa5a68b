"""Loads the corrections. They are append-only, apply in the order of their revisions, and cover only past calls."""

import hmac
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Literal

from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.event import EARLIEST_TS


@dataclass(frozen=True)
class Correction:
    """Covers the events in [`start`, `end`) that meet all conditions, after the earlier corrections."""

    revision: int
    kind: Literal["retag", "erase"]
    start: datetime
    end: datetime
    conditions: Mapping[str, str]
    """Keyed by column, or by `tags.KEY`. The value of a key of `condition_hashes` may have been erased."""
    condition_hashes: Mapping[str, str]
    labels: Mapping[str, str] = field(default_factory=dict)
    """The values that a retag sets."""
    other_tenants: Sequence[str] = ()
    """Where no other user has the id: the tenants that a retag moved the user from, and the empty tenant."""

    @property
    def tenant_names(self) -> set[str]:
        """The tenants under which a record other than an event belongs to the erased user."""
        return {self.conditions["tenant"], *self.other_tenants}


class CorrectionTimeline:
    """Immutable."""

    def __init__(self, entries: Sequence[Correction] = (), hash_key: str = "") -> None:
        self.entries = tuple(entries)
        self.hash_key = hash_key
        self.retags = [entry for entry in entries if entry.kind == "retag"]
        self.end = max((entry.end for entry in entries), default=EARLIEST_TS)
        """No correction covers this timestamp or a later one."""
        self.erasures_by_hash: dict[str, list[Correction]] = defaultdict(list)
        for entry in entries:
            if entry.kind == "erase":
                self.erasures_by_hash[entry.condition_hashes["user_id"]].append(entry)

    @property
    def revision(self) -> int:
        return len(self.entries)

    def hash_identifier(self, identifier: str) -> str:
        return hmac.digest(self.hash_key.encode(), identifier.encode(), "sha256").hex()

    def find_erasures(self, user_ids: Iterable[str]) -> list[tuple[Correction, str]]:
        """Return each erasure of one of `user_ids`, in any tenant, with that id."""
        return [
            (erasure, user_id)
            for user_id in (user_ids if self.erasures_by_hash else ())
            for erasure in self.erasures_by_hash.get(self.hash_identifier(user_id), ())
        ]

    def is_user_erased(self, tenant: str, user_id: str, timestamp: datetime) -> bool:
        """Return whether a record other than an event, which was made at `timestamp`, names an erased user."""
        erasures = self.find_erasures([user_id])
        return any(tenant in erasure.tenant_names and timestamp < erasure.end for erasure, _ in erasures)

    def build_user_condition(self, column: str) -> tuple[str, dict[str, object]]:
        """Return SQL that is true if `column` is an erased id, in any tenant, and its parameters."""
        hash_sql = f"lower(hex(HMAC('sha256', {column}, {{hash_key:String}})))"
        params = {"hash_key": self.hash_key, "user_hashes": list(self.erasures_by_hash)}
        return f"{column} != '' AND {hash_sql} IN {{user_hashes:Array(String)}}", dict(params)


def load_corrections(db: Database, previous: CorrectionTimeline | None = None) -> CorrectionTimeline:
    """Read only the entries that `previous` lacks. Return `previous` itself if there are none."""
    previous = previous or CorrectionTimeline()
    rows = db.query_rows(
        f"SELECT hash_key, {', '.join(column.name for column in fields(Correction))} FROM corrections"
        " WHERE revision > {revision:UInt32} ORDER BY revision, recorded_at LIMIT 1 BY revision",
        {"revision": previous.revision},
    )
    if not rows:
        return previous
    hash_keys = [row.pop("hash_key") for row in rows]
    return CorrectionTimeline([*previous.entries, *(Correction(**row) for row in rows)], hash_keys[0])
