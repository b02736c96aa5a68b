from tokenbook_ledger.corrections import erase, requests, retag
from tokenbook_ledger.rates.repricing import run_job


def preview_retag(db, where, labels, **period):
    return run_job(retag.preview_retag(db, requests.RetagRequest(where=where, set=labels, **period)))


def start_retag(db, where, labels, preview=None, reason="Wrong label", **period):
    """Return the job of a confirmed retag, which has not run yet."""
    confirm = dict((preview or preview_retag(db, where, labels, **period)).confirm)
    request = requests.ConfirmRetagRequest(where=where, set=labels, reason=reason, **confirm, **period)
    return retag.retag_events(db, request, "ada")


def run_retag(db, where, labels, **options):
    return run_job(start_retag(db, where, labels, **options)).correction


def preview_erasure(db, tenant, user_id):
    return erase.preview_erasure(db, requests.ErasureRequest(tenant=tenant, user_id=user_id))


def start_erasure(db, tenant, user_id, reason="Request"):
    """Record an erasure, and return its job."""
    confirm = dict(preview_erasure(db, tenant, user_id).confirm)
    request = requests.ConfirmErasureRequest(tenant=tenant, user_id=user_id, reason=reason, **confirm)
    return erase.erase_user(db, request, "ada")


def run_erasure(db, tenant, user_id, **options):
    return run_job(start_erasure(db, tenant, user_id, **options)).correction


def load_labels(db, columns):
    return sorted(tuple(row.values()) for row in db.query_rows(f"SELECT {columns} FROM usage_events"))


def find_tables_containing(db, text):
    """Search every column of every stored row, including the versions that no view reads."""
    tables = db.query_rows("SELECT name FROM system.tables WHERE database = currentDatabase() AND total_rows > 0")
    count_sql = "SELECT countIf(position(formatRowNoNewline('TSVRaw', *), {text:String}) > 0) FROM "
    return {table["name"] for table in tables if db.query_value(count_sql + table["name"], {"text": text})}
