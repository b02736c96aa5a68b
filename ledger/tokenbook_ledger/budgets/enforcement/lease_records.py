"""The table `budget_leases`, through which consoles share their grants."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from tokenbook_ledger.budgets.enforcement.grants import Holding
from tokenbook_ledger.storage.database import Database

_LEASES_SQL = """
SELECT scope_hash, lease_id, argMax((granted, used, acknowledged), sequence) AS totals,
    maxIf(acknowledged, recorded_at <= {data_through:DateTime64(6, 'UTC')}) AS confirmed, max(expires_at) AS kept_until
FROM budget_leases
WHERE scope_hash IN {scope_hashes:Array(UInt64)} AND expires_at > {data_through:DateTime64(6, 'UTC')}
GROUP BY scope_hash, lease_id
"""


class LeaseRecord(NamedTuple):
    scope_hash: int
    lease_id: int
    sequence: int
    granted: int
    used: int
    acknowledged: int
    recorded_at: datetime
    expires_at: datetime


class StoredLease(NamedTuple):
    holding: Holding
    acknowledged: int
    expires_at: datetime


type StoredLeases = defaultdict[int, dict[int, StoredLease]]
"""By scope hash and lease id."""


def load_leases(db: Database, scope_hashes: Collection[int], data_through: datetime) -> StoredLeases:
    """Return the leases whose grants may not be part of a spend that was read at `data_through`."""
    leases: StoredLeases = defaultdict(dict)
    for row in db.query_rows(_LEASES_SQL, {"scope_hashes": list(scope_hashes), "data_through": data_through}):
        granted, used, acknowledged = row["totals"]
        holding = Holding(granted, used, row["confirmed"])
        leases[row["scope_hash"]][row["lease_id"]] = StoredLease(holding, acknowledged, row["kept_until"])
    return leases


def save_leases(db: Database, records: Sequence[LeaseRecord]) -> None:
    db.insert_rows("budget_leases", [record._asdict() for record in records])
