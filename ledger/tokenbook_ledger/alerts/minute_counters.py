"""Reads the write counters that version cached sums. Read them before the sums that they version."""

from collections.abc import Sequence

from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import SINGLE_THREAD

_COUNTERS_SQL = """
SELECT roundDown(toInt64(minute) * 1000, {starts_ms:Array(Int64)}) AS start_ms, sum(counter) AS version
FROM minute_counters
WHERE hour >= toStartOfHour(toDateTime({start:UInt32})) AND hour < toDateTime({end:UInt32})
    AND minute >= toDateTime({start:UInt32}) AND minute < toDateTime({end:UInt32})
GROUP BY start_ms
"""


def load_counter_sums(db: Database, boundaries_ms: Sequence[int]) -> dict[int, int]:
    """Return the sum of the minutes' counters in each written bucket, by its start. A boundary is a whole minute."""
    params = {"starts_ms": list(boundaries_ms), "start": boundaries_ms[0] // 1000, "end": boundaries_ms[-1] // 1000}
    return {row["start_ms"]: row["version"] for row in db.query_rows(_COUNTERS_SQL, params, SINGLE_THREAD)}
