"""Reads and appends the claims and lines of imports. No stored row is ever changed or deleted."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from tokenbook_ledger.billing.bills.claims import Claim, LinesByBill, select_claimed_lines
from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import ALL_ACCOUNTS, USAGE, BillDayKey, BillLine
from tokenbook_ledger.billing.bills.results import StoredBill
from tokenbook_ledger.frames import MONEY
from tokenbook_ledger.periods import MAX_TIMESTAMP, MIN_TIMESTAMP, DateBounds, DateFilter, DateRange
from tokenbook_ledger.providers import normalize_account
from tokenbook_ledger.storage.database import Database

_DTYPES = frozendict[str, Any](
    dict.fromkeys(("day", "billing_month"), pl.Date)
    | dict.fromkeys(("cost_usd", "rounding_usd", "original_cost"), MONEY)
    | dict.fromkeys(("is_correction", "is_hourly", "provisional"), pl.Boolean),
    hour=pl.UInt8,
    hours=pl.UInt32,
    sequence=pl.UInt64,
    tokens=pl.Int64,
    requests=pl.Int64,
)
_LINE_SCHEMA = pl.Schema({name: _DTYPES.get(name, pl.String) for name in BillLine._fields})
_CLAIM_SCHEMA = pl.Schema({name: _DTYPES.get(name, pl.String) for name in Claim._fields})
_DATE_RANGE_SQL = "day >= {start:Date} AND day < {end:Date}"
# The days of corrections count only for an import that has nothing else.
_STORED_BILLS_SQL = """
SELECT bill, provider, account, feed, days[1] AS first_day, days[-1] AS last_day, length(days) AS day_count,
    provisional_days, if(feed = 'cost', usage_usd, NULL) AS invoiced_usd, credits_usd, tax_usd, token_count AS tokens,
    mapFromArrays(original.1, original.2) AS original_amounts, file, actor AS by, at
FROM
(
    SELECT bill, provider, account, feed, groupUniqArrayIf(day, NOT startsWith(kind, 'correction')) AS own_days,
        arraySort(if(empty(own_days), groupUniqArray(day), own_days)) AS days,
        uniqExactIf(day, provisional AND kind = 'usage') AS provisional_days,
        arrayStringConcat(arraySort(groupUniqArray(source)), ', ') AS file, any(imported_by) AS actor,
        toDateTime(max(imported_at)) AS at
    FROM bill_current_claims GROUP BY bill, provider, account, feed
) AS c
LEFT JOIN
(
    SELECT bill, provider, account, feed, sumIf(cost_usd, charge = 'usage') AS usage_usd,
        sumIf(cost_usd, charge = 'credit') AS credits_usd, sumIf(cost_usd, charge = 'tax') AS tax_usd,
        sum(tokens) AS token_count,
        sumMapIf([toString(currency)], [assumeNotNull(original_cost)], original_cost IS NOT NULL) AS original
    FROM bill_lines GROUP BY bill, provider, account, feed
) AS l USING (bill, provider, account, feed)
ORDER BY last_day DESC, provider, account, feed, at DESC"""


@dataclass(frozen=True)
class BillData:
    lines: list[BillLine]
    """Fees, corrections, credits and tax can be on a day that is not covered. They add to its metered cost."""
    provisional_by_key: Mapping[BillDayKey, bool]
    """Every day whose usage a bill covers, and whether it is provisional. A covered day without lines had no usage."""

    @classmethod
    def from_claims(cls, claims: Sequence[Claim], lines: Iterable[BillLine]) -> Self:
        """A line of one account joins the bill of all accounts, if that bill covers its day."""
        usage_claims = group_by_key((claim for claim in claims if claim.kind == USAGE), lambda claim: claim.day_key)
        covered = {key: any(claim.provisional for claim in group) for key, group in usage_claims.items()}
        return cls(
            [
                line._replace(account=ALL_ACCOUNTS)
                if line.account and BillDayKey(line.provider, ALL_ACCOUNTS, line.feed, line.day) in covered
                else line
                for line in lines
            ],
            covered,
        )

    def filter_by(self, date_filter: DateFilter, provider: str | None = None, account: str | None = None) -> BillData:
        account = account and normalize_account(account)

        def is_selected(item: BillDayKey | BillLine) -> bool:
            is_in_scope = item.day in date_filter and provider in (None, item.provider)
            return is_in_scope and account in (None, normalize_account(item.account))

        keys = {key: provisional for key, provisional in self.provisional_by_key.items() if is_selected(key)}
        return BillData(list(filter(is_selected, self.lines)), keys)


def load_bill_data(db: Database, days: DateBounds) -> BillData:
    """An import's lines are immutable, so a concurrent import or removal cannot change a part of the result."""
    claims = _query_claims(db, f"bill_current_claims WHERE {_DATE_RANGE_SQL}", _build_date_params(days))
    lines_by_bill = select_claimed_lines(claims, load_lines(db, claims))
    return BillData.from_claims(claims, (line for lines in lines_by_bill.values() for line in lines))


def load_active_claims(db: Database, providers: Collection[str], days: DateBounds) -> list[Claim]:
    """Return the claims of every import that is not removed, including the superseded ones."""
    source = (
        f"bill_claim_history WHERE NOT is_removed AND provider IN {{providers:Array(String)}} AND {_DATE_RANGE_SQL}"
    )
    return _query_claims(db, source, _build_date_params(days) | {"providers": list(providers)})


def load_import_claims(db: Database, bill_id: str) -> list[Claim]:
    return _query_claims(db, "bill_claim_history WHERE bill = {bill:String}", {"bill": bill_id})


def load_lines(db: Database, claims: Sequence[Claim]) -> LinesByBill:
    """Return a superset of the stored lines of `claims`. `select_claimed_lines` reduces it."""
    lines_by_bill: LinesByBill = {claim.bill: [] for claim in claims}
    if not claims:
        return lines_by_bill
    days = DateRange.from_days({claim.day for claim in claims})
    sql = (
        f"SELECT bill, {', '.join(BillLine._fields)} FROM bill_import_lines"
        f" WHERE bill IN {{bills:Array(String)}} AND {_DATE_RANGE_SQL}"
    )
    frame = db.query_frame(sql, _build_date_params(days) | {"bills": list(lines_by_bill)}).cast(_LINE_SCHEMA)
    for bill_id, *values in frame.iter_rows():
        lines_by_bill[bill_id].append(BillLine(*values))
    return lines_by_bill


def query_next_sequence(db: Database) -> int:
    """Concurrent imports can get the same sequence. Their ids then order them, the same way for every reader."""
    # The sequence of an import of release 0.1.0 is its time in nanoseconds.
    sql = "SELECT greatest(max(sequence) + 1, toUInt64(toUnixTimestamp64Nano(now64(9)))) FROM bill_claims"
    return int(db.query_value(sql))


def insert_import(db: Database, claims: Sequence[Claim], lines: Sequence[BillLine], actor: str) -> None:
    """The claims are inserted last, in one block, so an interrupted import changes nothing."""
    line_frame = pl.DataFrame(lines, _LINE_SCHEMA, orient="row")
    db.insert("bill_import_lines", line_frame.with_columns(bill=pl.lit(claims[0].bill)))
    db.insert("bill_claims", pl.DataFrame(claims, _CLAIM_SCHEMA, orient="row").with_columns(imported_by=pl.lit(actor)))


def list_stored_bills(db: Database) -> list[StoredBill]:
    """Return the current part of each import, by descending `last_day`."""
    return [StoredBill.model_validate({"days": row.pop("day_count")} | row) for row in db.query_rows(_STORED_BILLS_SQL)]


def _query_claims(db: Database, source: str, params: Mapping[str, Any]) -> list[Claim]:
    frame = db.query_frame(f"SELECT {', '.join(Claim._fields)} FROM {source}", params).cast(_CLAIM_SCHEMA)
    return [Claim(*row) for row in frame.iter_rows()]


def _build_date_params(days: DateBounds) -> dict[str, Any]:
    return {"start": str(days.start or MIN_TIMESTAMP.date()), "end": str(days.end or MAX_TIMESTAMP.date())}
