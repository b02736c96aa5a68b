from datetime import timedelta
from uuid import uuid4

import pytest

from tests.ledger.rag.traffic import TrafficSimulator, build_message, generate_text
from tests.support.ledger import DEFAULT_TIMESTAMP, store_usage_events
from tokenbook_ledger.periods import DAY, Period
from tokenbook_ledger.rag.activity import DailyTraffic, estimate_monthly_count
from tokenbook_ledger.rag.advice import generate_advice
from tokenbook_ledger.reporting.usage import UsageQuery

LATEST_TS = DEFAULT_TIMESTAMP.replace(hour=0, minute=0)


def build_days(counts_by_age):
    """Each day's traffic lasts from midnight to 23:00. A key is the day's age in days."""
    return [
        DailyTraffic(LATEST_TS - age * DAY, LATEST_TS - age * DAY + timedelta(hours=23), count)
        for age, count in sorted(counts_by_age.items(), reverse=True)
    ]


@pytest.mark.parametrize(
    ("counts_by_age", "expected_count"),
    [
        pytest.param(dict.fromkeys(range(1, 31), 100), 3000, id="steady"),
        pytest.param(dict.fromkeys(range(1, 4), 100), 3000, id="new"),
        pytest.param(dict.fromkeys(range(22, 31), 100), 0, id="stopped three weeks ago"),
        pytest.param(dict.fromkeys(range(3, 31), 100), 0, id="stopped two days ago"),
        pytest.param(dict.fromkeys(range(1, 31), 1) | dict.fromkeys(range(22, 31), 100), 30, id="mostly stopped"),
        pytest.param({age: 70 for age in range(3, 31) if age % 7 not in (1, 2)}, 1500, id="idle on weekends"),
        pytest.param(dict.fromkeys((6, 13, 20, 27), 100), 400 / 27 * 30, id="weekly"),
    ],
)
def test_the_monthly_count_follows_the_current_traffic(counts_by_age, expected_count):
    assert estimate_monthly_count(build_days(counts_by_age), LATEST_TS) == pytest.approx(expected_count)


def test_a_retired_prompt_version_gets_no_advice_in_any_period(db):
    events = []
    for version, start_day in (("v7", 0), ("v8", 21)):
        traffic = TrafficSimulator(prompt_version=version)
        traffic.elapsed_seconds = start_day * 86_400
        for output in range(100, 2100, 100):
            traffic.send_request(generate_text(50, "s"), [build_message("user", "Hi")], output=output, max_tokens=None)
        events += traffic.events

    def list_advised_versions(period):
        return {
            entry.where["prompt_version"] for entry in generate_advice(db, UsageQuery(period=period), load_by_k=list)
        }

    store_usage_events(db, events)
    assert list_advised_versions(Period()) == {"v8"}
    v7_period = Period(end=DEFAULT_TIMESTAMP + DAY)
    assert list_advised_versions(v7_period) == set()
    store_usage_events(db, [events[0].model_copy(update={"event_id": uuid4(), "ts": events[-1].ts})])
    assert list_advised_versions(v7_period) == {"v7"}
