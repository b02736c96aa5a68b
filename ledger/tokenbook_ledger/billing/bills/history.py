"""The log of imports, removals and restorations."""

import json

from tokenbook_ledger.billing.bills.results import BillAction, BillEffect, BillOperation
from tokenbook_ledger.storage.database import Database

# An interrupted import has a row in `bill_operations` and no claims. An import of release 0.1.0 has only claims.
_HISTORY_SQL = """
SELECT bill, action, actor, reason, effect, toDateTime(operation_at) AS at, file, providers, first_day, last_day,
    multiIf(removed, 'removed', current_hours = claimed_hours, 'current',
        current_hours = 0, 'superseded', 'partly superseded') AS state
FROM
(
    SELECT bill, version, action, actor, reason, effect, at AS operation_at FROM bill_operations
    UNION ALL
    SELECT bill, 0, 'import', any(imported_by), '', '', max(imported_at) FROM bill_day_claims FINAL GROUP BY bill
) AS o
INNER JOIN
(
    SELECT bill, arrayStringConcat(arraySort(groupUniqArray(source)), ', ') AS file, max(is_removed) AS removed,
        arraySort(groupUniqArray(toString(provider))) AS providers, min(day) AS first_day, max(day) AS last_day,
        sum(bitCount(hours)) AS claimed_hours
    FROM bill_claim_history GROUP BY bill
) AS h USING bill
LEFT JOIN (SELECT bill, sum(bitCount(hours)) AS current_hours FROM bill_current_claims GROUP BY bill) AS c USING bill
WHERE ({provider:String} = '' OR has(providers, {provider:String})) AND ({bill:String} = '' OR bill = {bill:String})
ORDER BY operation_at DESC, version DESC, bill LIMIT {limit:UInt32} OFFSET {offset:UInt32}"""


def append_operation(
    db: Database, bill_id: str, action: BillAction, actor: str, reason: str, effect: BillEffect
) -> None:
    version = db.query_value(
        "SELECT max(version) + 1 FROM bill_operations WHERE bill = {bill:String}", {"bill": bill_id}
    )
    row = {"bill": bill_id, "version": version, "action": action, "actor": actor, "reason": reason}
    db.insert_rows("bill_operations", [row | {"effect": effect.model_dump_json()}])


def is_import_removed(db: Database, bill_id: str) -> bool:
    sql = "SELECT max(is_removed) FROM bill_claim_history WHERE bill = {bill:String}"
    return bool(db.query_value(sql, {"bill": bill_id}))


def list_bill_history(
    db: Database, limit: int, offset: int = 0, provider: str | None = None, bill_id: str = ""
) -> list[BillOperation]:
    """Return the operations, latest first."""
    rows = db.query_rows(_HISTORY_SQL, {"limit": limit, "offset": offset, "provider": provider or "", "bill": bill_id})
    effects = [json.loads(row.pop("effect") or "{}") for row in rows]
    return [BillOperation.model_validate(row | effect) for row, effect in zip(rows, effects, strict=True)]
