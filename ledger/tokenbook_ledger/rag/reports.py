"""The RAG reports, each over the query's period or a default one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from tokenbook_ledger.periods import MIN_TIMESTAMP, Period
from tokenbook_ledger.rag import results
from tokenbook_ledger.rag.advice import generate_advice
from tokenbook_ledger.rag.answers import query_answer_costs
from tokenbook_ledger.rag.calibration import query_calibration
from tokenbook_ledger.rag.shares import query_segment_shares
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS
from tokenbook_ledger.reporting.expiry import find_expiry_cutoff
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase

_DEFAULT_PERIOD = timedelta(days=30)


class Reports:
    def __init__(self, db: Database, query: UsageQuery) -> None:
        self._db, start = MemoizedDatabase(db), find_default_start(db, query)
        self._query = replace(query, period=Period(start, query.period.end)) if start else query
        self._bounds: dict[str, Any] = {
            "default_from": start,
            "retained_from": find_expiry_cutoff(self._db, self._query),
        }

    def query_overview(self) -> results.RagOverview:
        segments, answers, advice = query_sections(self._db, self._query)
        return results.RagOverview(segments=segments, answers=answers, advice=advice, **self._bounds)

    def query_segments(self) -> results.SegmentReport:
        return results.SegmentReport(**dict(query_segment_shares(self._db, self._query)), **self._bounds)

    def query_answers(self) -> results.AnswerCostReport:
        return results.AnswerCostReport(**dict(query_answer_costs(self._db, self._query)), **self._bounds)

    def query_advice(self) -> results.AdviceReport:
        return results.AdviceReport(advice=generate_advice(self._db, self._query), **self._bounds)

    def query_calibration(self) -> results.CalibrationReport:
        return results.CalibrationReport(rows=query_calibration(self._db, self._query), **self._bounds)


def query_sections(
    db: Database, query: UsageQuery
) -> tuple[results.SegmentShares, results.AnswerCosts, list[results.AdviceEntry]]:
    """Run the reports concurrently. `query.group_by` applies to the segments."""
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(query_answer_costs, db, replace(query, group_by=()))
        segments = pool.submit(query_segment_shares, db, query)
        advice = generate_advice(db, query, lambda: answers.result().by["k"])
    return segments.result(), answers.result(), advice


def find_default_start(db: Database, query: UsageQuery) -> datetime | None:
    """Without a default start, the run time of a report would grow with the ledger's age."""
    if query.period.start > MIN_TIMESTAMP or query.filters.keys() & {*TIME_DIMENSIONS, "trace_id"}:
        return None
    sql = "SELECT min(hour) AS first, max(hour) AS last FROM hour_bumps WHERE hour < {end:DateTime64(6, 'UTC')}"
    hours = db.query_rows(sql, {"end": query.period.end})[0]
    start: datetime = hours["last"].replace(hour=0) - _DEFAULT_PERIOD
    return start if start > hours["first"] else None
