from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    seal_cold_hours,
    store_raw_records,
    store_usage_events,
)
from tokenbook_schemas.notices import Drop

SQL_METACHARACTERS = "a'b\\c\t{p0:String} \\N %s"


def get_json(api, path="/v1/usage", **params):
    response = api.get(path, params={name.rstrip("_"): value for name, value in params.items()})
    assert response.status_code == 200, response.text
    return response.json()


def count_calls_by(api, name, **params):
    return {row[name]: row["calls"] for row in get_json(api, group_by=name, **params)["rows"]}


def test_rows_and_total_have_exact_sums_and_categories(api, db):
    search = make_usage_event(
        tenant="acme", provider="pinecone", model="", category="vector_search", reported_cost_usd="2e-7"
    )
    store_usage_events(
        db, [make_usage_event(tenant="acme"), make_usage_event(tenant="acme"), make_usage_event(tenant="zeta"), search]
    )
    report = get_json(api, group_by="tenant")
    assert [(row["tenant"], row["calls"], row["billed_cost_usd"]) for row in report["rows"]] == [
        ("acme", 3, "0.0070002"),
        ("zeta", 1, "0.0035"),
    ]
    assert report["covers"] == ["model", "vector_search"]
    total = report["total"]
    assert (total["billed_cost_usd"], total["estimated_cost_usd"], total["cost_is_partial"]) == (
        "0.0105002",
        "0",
        False,
    )


@pytest.mark.parametrize("group_by", ["", "tenant", "user_id"])
def test_an_empty_ledger_has_no_rows_and_a_zero_total(api, group_by):
    report = get_json(api, group_by=group_by)
    assert (report["rows"], report["total"]["calls"], report["total"]["billed_cost_usd"]) == ([], 0, "0")


def test_each_gap_makes_only_its_row_partial_and_estimates_are_not_billed(api, db):
    missing = {"usage_state": "missing"}
    store_usage_events(
        db,
        [
            make_usage_event(tenant="complete"),
            make_usage_event(tenant="rate-limited", status="error", http_status=429, **missing),
            make_usage_event(tenant="unpriced", model="no-such-model"),
            make_usage_event(tenant="missing", status="cancelled", estimated_input_tokens=1000, **missing),
            make_usage_event(tenant="partial", status="cancelled", usage_state="partial"),
        ],
    )
    report = get_json(api, group_by="tenant")
    assert {row["tenant"] for row in report["rows"] if row["cost_is_partial"]} == {"unpriced", "missing", "partial"}
    total = report["total"]
    assert (Decimal(total["billed_cost_usd"]), total["estimated_cost_usd"]) == (2 * DEFAULT_COST, "0.0025")
    assert (total["unpriced_calls"], len(total["partial_reasons"])) == (1, 3)


def test_dead_letters_and_drops_make_only_their_periods_partial(api, db):
    april = DEFAULT_TIMESTAMP + timedelta(days=30)
    store_usage_events(db, [make_usage_event(), Drop(event_id=uuid4(), ts=april, until=april, count=7, reason="full")])
    store_raw_records(db, [b'{"ts": "2026-05-05T00:00:00Z"}'])

    def get_gaps(month, next_month):
        total = get_json(api, from_=month, to=next_month)["total"]
        return total["cost_is_partial"], total["dropped_events"], total["dead_letters"]

    assert get_gaps("2026-03", "2026-04") == (False, 0, 0)
    assert get_gaps("2026-04", "2026-05") == (True, 7, 0)
    assert get_gaps("2026-05", "2026-06") == (True, 0, 1)
    store_raw_records(db, [b"no time at all"])
    assert get_gaps("2026-03", "2026-04") == (True, 0, 1)


def test_any_bounds_count_exactly_the_events_between_them(api, db):
    times = [DEFAULT_TIMESTAMP + timedelta(minutes=15 * index) for index in range(-2, 12)]
    store_usage_events(db, [make_usage_event(ts=ts) for ts in times])
    seal_cold_hours(db, 0)
    for first, last in [(0, 4), (1, 2), (1, 13), (4, 9), (3, 5), (2, 8), (0, 3)]:
        bounds = {"from_": times[first].isoformat(), "to": times[last].isoformat()}
        assert get_json(api, **bounds)["total"]["calls"] == last - first
    assert get_json(api, from_="2026-03-10T17:30:00+05:30", to="2026-03-10 12:00:00.000001")["total"]["calls"] == 1
    assert api.get("/v1/usage?to=2026-03-10T17:31:00+05:30").json()["total"]["calls"] == 1  # its + arrives as a space


@pytest.mark.parametrize("group_by", ["tenant,day", "model,hour"])
def test_daily_hourly_and_raw_sources_have_no_gap_or_overlap(api, db, group_by):
    times = [DEFAULT_TIMESTAMP + timedelta(minutes=345 * index) for index in range(20)]
    store_usage_events(db, [make_usage_event(ts=ts) for ts in times])
    seal_cold_hours(db, 0)
    store_usage_events(db, [make_usage_event(ts=times[9])])
    for first, last in [(0, 19), (2, 11), (1, 3), (10, 18)]:
        report = get_json(api, group_by=group_by, from_=times[first].isoformat(), to=times[last].isoformat())
        assert sum(row["calls"] for row in report["rows"]) == last - first + (first <= 9 < last)


def test_whole_days_by_tenant_and_feature_read_only_the_daily_rollup(api, db):
    store_usage_events(db, [make_usage_event()])
    seal_cold_hours(db, 0)
    db.execute("TRUNCATE TABLE usage_raw")
    db.execute("TRUNCATE TABLE hourly_sealed")
    assert get_json(api, group_by="tenant,feature,month", from_="2026-03", to="2026-04")["total"]["calls"] == 1


def test_a_total_that_needs_expired_events_is_partial(api, db):
    store_usage_events(db, [make_usage_event()])
    db.insert_rows("retention_floors", [{"kept_from": DEFAULT_TIMESTAMP + timedelta(days=1)}])
    assert not get_json(api, from_="2026-03-10T12:00", to="2026-03-10T14:00")["total"]["cost_is_partial"]
    for params, subject in (({"from_": "2026-03-10T12:10"}, "parts of an hour"), ({"user_id": "u"}, "these fields")):
        assert get_json(api, **params)["total"]["partial_reasons"] == [
            f"{subject} need raw events, which are retained only from 2026-03-11"
        ]


def test_grouping_and_filtering_by_fields_tags_and_time(api, db):
    store_usage_events(
        db,
        [
            make_usage_event(tenant=SQL_METACHARACTERS, user_id="u1", tags={"plan": "free", SQL_METACHARACTERS: "x"}),
            make_usage_event(
                tenant="acme", user_id="u2", tags={"plan": "pro"}, ts=DEFAULT_TIMESTAMP + timedelta(days=1)
            ),
            make_usage_event(user_id="u2", ts=DEFAULT_TIMESTAMP + timedelta(days=1)),
        ],
    )
    assert count_calls_by(api, "user_id") == count_calls_by(api, "tags.user_id") == {"u2": 2, "u1": 1}
    assert count_calls_by(api, "tags.plan") == count_calls_by(api, "plan") == {"free": 1, "pro": 1, "": 1}
    assert list(count_calls_by(api, "day").items()) == [("2026-03-10", 1), ("2026-03-11", 2)]
    assert count_calls_by(api, "hour", user_id="u1") == {"2026-03-10T12:00:00Z": 1}
    assert count_calls_by(api, "tenant", tenant=[SQL_METACHARACTERS, ""]) == {SQL_METACHARACTERS: 1, "": 1}
    assert count_calls_by(api, "tenant", **{f"tags.{SQL_METACHARACTERS}": "x"}) == {SQL_METACHARACTERS: 1}
    assert [event["user_id"] for event in get_json(api, "/v1/events", plan="pro", day="2026-03-11")["events"]] == ["u2"]


def test_grouping_by_a_bare_tag_named_like_a_result_field_is_rejected(api, db):
    store_usage_events(db, [make_usage_event(tags={"calls": "many"})])
    response = api.get("/v1/usage", params={"group_by": "calls"})
    assert response.status_code == 400
    assert response.json()["detail"] == "'calls' is a result field. To group by a tag of that name, use tags.calls."
    assert count_calls_by(api, "tags.calls") == {"many": 1}


def test_a_limit_returns_the_highest_cost_rows_and_the_full_total(api, db):
    store_usage_events(
        db, [make_usage_event(tenant="big"), make_usage_event(tenant="big"), make_usage_event(tenant="small")]
    )
    report = get_json(api, group_by="tenant", limit=1)
    assert ([row["tenant"] for row in report["rows"]], report["truncated"], report["total"]["calls"]) == (
        ["big"],
        True,
        3,
    )
    assert not get_json(api, group_by="tenant", limit=2)["truncated"]


def test_a_comparison_sorts_by_change_and_includes_previous_only_groups(api, db):
    now = datetime.now(UTC) - timedelta(minutes=1)
    yesterday = now - timedelta(days=1)
    today = [make_usage_event(ts=now, tenant="new") for _ in range(3)] + [make_usage_event(ts=now, tenant="same")]
    store_usage_events(
        db, [*today, make_usage_event(ts=yesterday, tenant="same"), make_usage_event(ts=yesterday, tenant="removed")]
    )
    report = get_json(api, group_by="tenant", since="15m", compare="1d")
    changes = [(row["tenant"], row["change_usd"]) for row in report["rows"]]
    assert changes == [("new", "0.0105"), ("removed", "-0.0035"), ("same", "0")]
    assert report["total"]["change_usd"] == "0.007"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"group_by": "tennant"}, "Did you mean tenant"),
        ({"tennant": "acme"}, "Did you mean tenant"),
        ({"group_by": "1) FROM system.users --"}, "is not a field"),
        ({"from": "03/04/2026"}, "is not a time"),
        ({"from": "2026-03-10", "to": "2026-03-10"}, "exclusive"),
        ({"since": "soon"}, "is not a duration"),
        ({"compare": "1d"}, "needs a period"),
        ({"limit": "0"}, "limit"),
        ({"status": "canceled"}, "Did you mean cancelled"),
        ({"streamed": "yes"}, "true, false"),
        ({"day": "2026-3-10"}, "Write it as 2027-01-31"),
    ],
)
def test_an_invalid_query_is_rejected_with_its_cause(api, params, message):
    response = api.get("/v1/usage", params=params)
    assert response.status_code in (400, 422)
    assert message in response.json()["detail"]


def test_a_trace_shows_its_steps_in_order_with_every_attempt(api, db):
    later = {"trace_id": "ans/1", "step": "generate", "ts": DEFAULT_TIMESTAMP + timedelta(seconds=1)}
    failed = make_usage_event(status="error", http_status=500, usage_state="missing", **later)
    store_usage_events(
        db,
        [
            make_usage_event(attempt=2, **later),
            failed,
            make_usage_event(trace_id="ans/1", step="rewrite", billed_output_tokens=0),
            make_usage_event(),
        ],
    )
    report = get_json(api, "/v1/traces/ans/1")
    steps = [(step["step"], step["calls"], step["billed_cost_usd"]) for step in report["steps"]]
    assert steps == [("rewrite", 1, "0.0025"), ("generate", 2, "0.0035")]
    assert [event["status"] for event in report["events"]] == ["ok", "error", "ok"]
    assert api.get("/v1/traces/unknown").status_code == 404
