from clickhouse_connect.driver.exceptions import OperationalError
from msgspec import structs

from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.feed.cursor import Cursor
from tokenbook_ledger.feed.results import FeedPage
from tokenbook_ledger.ingestion import copy_check


def post_events(api, *events):
    return api.post("/v1/events", content="\n".join(event.model_dump_json() for event in events))


def test_a_truncated_list_says_so_and_the_feed_has_the_same_values(db, api):
    store_usage_events(db, [make_usage_event(reported_cost_usd="0.000000100", tags={"a": "/"}) for _ in range(2)])
    assert api.get("/v1/events?limit=1").json()["truncated"]
    listed, page = api.get("/v1/events?limit=2").json(), api.get("/v1/events?cursor=start").json()
    assert not listed["truncated"]
    assert FeedPage.model_validate(page).model_dump(mode="json") == page
    events_by_id = {event["event_id"]: event for event in listed["events"]}
    assert len(page["events"]) == 2
    for entry in page["events"]:
        assert {name for name, value in entry.items() if events_by_id[entry["event_id"]].get(name) != value} == {
            "entry_id",
            "sign",
        }


def test_a_cursor_that_cannot_be_continued_gets_its_cause(api):
    cursor = api.get("/v1/events?cursor=start").json()["next_cursor"]
    foreign_cursor = structs.replace(Cursor.decode(cursor), ledger_id="00000000").encode()
    expected_errors = {
        "": (400, "Send `start`"),
        "é": (400, "is not valid"),
        cursor[:-4]: (400, "is not valid"),
        f"{cursor}&tenant=acme": (400, "other filters"),
        f"{cursor}&from=2026-03": (400, "other filters"),
        "start&since=1d": (400, "Use `from`"),
        "start&user_id=u": (400, "'user_id'"),
        "start&status=fine": (400, "not a valid status"),
        "start&limit=10001": (400, "at most 10,000"),
        foreign_cursor: (410, "another ledger"),
    }
    for parameters, (status, cause) in expected_errors.items():
        response = api.get(f"/v1/events?cursor={parameters}")
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), response.text


def test_the_sender_of_a_copy_that_is_not_applied_is_told(db, api, monkeypatch):
    event, corrected = make_usage_event(tenant="acme"), make_usage_event(event_revision=1)
    store_usage_events(db, [event, corrected])
    changed = event.model_copy(update={"tenant": "globex"})
    response = post_events(api, make_usage_event(), changed)
    assert response.status_code == 422
    assert response.json()["detail"].startswith("line 2: tenant: differs from an earlier copy")

    lines = [
        event,
        event.model_copy(update={"latency_ms": 1.0}),
        event.model_copy(update={"usage_state": "partial"}),
        corrected.model_copy(update={"event_revision": 0}),
        corrected.model_copy(update={"ts": corrected.ts.replace(minute=0)}),
        make_usage_event(event_revision=1),
        changed.model_copy(update={"ts": event.ts.replace(second=5)}),
    ]
    warnings = post_events(api, *lines).json()["warnings"]
    expected_fields = ["latency_ms", "usage_state", *["event_revision"] * 3, "ts"]
    assert [(warning["line"], warning["field"]) for warning in warnings] == list(enumerate(expected_fields, 2))
    assert post_events(api, changed.model_copy(update={"event_revision": 1})).json() == {"accepted": 1}
    monkeypatch.setattr(copy_check, "_MAX_SCANNED_ROWS", 1)
    assert [warning["field"] for warning in post_events(api, lines[1], lines[-1]).json()["warnings"]] == ["latency_ms"]

    def raise_error(*_, **__):
        raise OperationalError("down")

    monkeypatch.setattr(copy_check, "find_unapplied_copies", raise_error)
    assert post_events(api, changed).json() == {"accepted": 1}
