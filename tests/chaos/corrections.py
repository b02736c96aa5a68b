"""An erasure and a retag that are abandoned once they are recorded, so that the workers must finish them."""

from tests.ledger.corrections.helpers import start_erasure, start_retag
from tokenbook_ledger.ingestion.corrections.progress import load_unfinished

_ERASED_USER = {"tenant": "tenant-2", "user_id": "user-0"}
_OLD_TENANT, _NEW_TENANT = "tenant-1", "tenant-0"
_USER_ROWS_SQL = "SELECT count() FROM {table} WHERE tenant = {{tenant:String}} AND user_id = {{user_id:String}}"


def record_erasure(cluster):
    cluster.wait_for(lambda: _count_user_rows(cluster.db, "usage_raw"), "a call of the user to erase")
    start_erasure(cluster.db, **_ERASED_USER)
    cluster.erased_users.add((_ERASED_USER["tenant"], _ERASED_USER["user_id"]))


def record_retag(cluster):
    _wait_until_finished(cluster)
    job = start_retag(cluster.db, {"tenant": _OLD_TENANT}, {"tenant": _NEW_TENANT})
    for _ in job:
        if load_unfinished(cluster.db):
            break
    cluster.retagged_tenants[_OLD_TENANT] = _NEW_TENANT


def wait_for_corrections(cluster):
    _wait_until_finished(cluster)
    for table in ("usage_raw", "feed_entries"):
        cluster.wait_for(lambda table=table: not _count_user_rows(cluster.db, table), f"the erasure from {table}")


def _wait_until_finished(cluster):
    cluster.wait_for(lambda: not load_unfinished(cluster.db), "a worker to finish the correction")


def _count_user_rows(db, table):
    return db.query_value(_USER_ROWS_SQL.format(table=table), _ERASED_USER)
