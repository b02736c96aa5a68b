"""A client that closes its connection while a route runs, on a real socket."""

import json
import socket
from contextlib import contextmanager
from threading import Event

import pytest

from tests.support.console import ADMIN_TOKEN
from tests.support.free_sql import ENDLESS_SQL, count_endless_queries
from tests.support.ledger import make_usage_event, store_usage_events
from tests.support.processes import wait_until
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import create_listener, serve_in_background
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.limited_database import RequestDatabase


@pytest.fixture
def send_request(services):
    """Send a request without reading the response. The connection is closed at the end of the block."""
    listener = create_listener("127.0.0.1", 0)

    @contextmanager
    def open_request(method, path, payload=None):
        body = json.dumps(payload) if payload else ""
        headers = (
            f"Authorization: Bearer {ADMIN_TOKEN}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        with socket.create_connection(listener.getsockname()) as connection:
            connection.sendall(f"{method} {path} HTTP/1.1\r\nHost: local\r\n{headers}\r\n\r\n{body}".encode())
            yield

    with serve_in_background(create_app(services), listener):
        yield open_request


@pytest.mark.parametrize("path", ["/v1/usage", "/v1/export", "/explore"])
def test_a_disconnect_cancels_the_query_of_a_report_an_export_and_a_page(db, send_request, monkeypatch, caplog, path):
    monkeypatch.setattr(RequestDatabase, "query_rows", lambda self, *_: Database.query_rows(self, ENDLESS_SQL))
    with send_request("GET", path):
        wait_until(lambda: count_endless_queries(db))
    wait_until(lambda: not count_endless_queries(db), 30)
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_retag_finishes_after_a_disconnect_that_follows_its_first_write(db, api, send_request, monkeypatch):
    store_usage_events(db, [make_usage_event(tenant="acme")])
    has_written, is_cancelled, cancel_queries = Event(), Event(), RequestDatabase.cancel_queries
    retag = {"where": {"tenant": "acme"}, "set": {"tenant": "zenith"}}
    preview = api.post("/v1/corrections/retag/preview", json=retag).json()

    def insert_and_pause(self, *arguments, **options):
        Database.insert_rows(self, *arguments, **options)
        has_written.set()
        assert is_cancelled.wait(30)

    monkeypatch.setattr(RequestDatabase, "insert_rows", insert_and_pause)
    monkeypatch.setattr(RequestDatabase, "cancel_queries", lambda self: (cancel_queries(self), is_cancelled.set()))
    with send_request("POST", "/v1/corrections/retag", retag | preview["confirm"] | {"reason": "Renamed"}):
        assert has_written.wait(30)
    assert is_cancelled.wait(30)
    wait_until(lambda: api.get("/v1/corrections").json()["rows"][0]["is_finished"], 30)
    assert db.query_value("SELECT tenant FROM usage_events") == "zenith"
