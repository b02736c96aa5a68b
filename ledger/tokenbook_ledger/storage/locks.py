"""A lock in ClickHouse. It is needed because two workers can both be the leader during a rebalance."""

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

from tokenbook_ledger.storage.database import Database

_INSERT_CLAIM_SQL = (
    "INSERT INTO alert_locks SELECT {name:String}, {holder:UUID}, now64(3) + toIntervalSecond({seconds:UInt32}),"
    " {released:UInt8}"
)
_COUNT_OTHER_HOLDERS_SQL = (
    "SELECT count() FROM alert_locks FINAL"
    " WHERE name = {name:String} AND holder != {holder:UUID} AND NOT released AND until > now64(3)"
)


@contextmanager
def try_acquire_lock(db: Database, name: str, seconds: int) -> Iterator[bool]:
    """Yield whether the lock was acquired, without waiting. It expires after `seconds`, by the server's clock.

    Each contender inserts its claim before it reads the other claims, so at least one of two contenders sees the
    other. Both may fail to acquire the lock.
    """
    claim = {"name": name, "holder": str(uuid4()), "seconds": seconds}
    if db.query_value(_COUNT_OTHER_HOLDERS_SQL, claim):
        yield False
        return
    db.insert_select(_INSERT_CLAIM_SQL, claim | {"released": 0})
    try:
        yield not db.query_value(_COUNT_OTHER_HOLDERS_SQL, claim)
    finally:
        db.insert_select(_INSERT_CLAIM_SQL, claim | {"released": 1})
