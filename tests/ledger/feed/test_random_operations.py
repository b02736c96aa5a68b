"""Consumers with different tokens and page sizes equal the ledger after any sequence of operations."""

import random
from datetime import timedelta
from uuid import UUID

import pytest

from tests.ledger.feed.consumer import Consumer
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.feed import publishing

TENANTS = ("acme", "globex", "initech")
PLACEHOLDER = {"usage_state": "missing", "billed_input_tokens": None, "billed_output_tokens": None}


class RandomLedger:
    def __init__(self, db, api, rng):
        self.db, self.api, self.rng = db, api, rng
        self.sent_events = []
        self.operations = [self.store_batch, self.reprice_events, self.retag_events, self.erase_user, self.merge_parts]

    def store_batch(self):
        batch = [self.build_new_event() for _ in range(4)]
        batch += map(self.build_copy, self.rng.sample(self.sent_events, min(8, len(self.sent_events))))
        self.sent_events += batch
        store_usage_events(self.db, batch)

    def build_new_event(self):
        rng = self.rng
        event = make_usage_event(
            event_id=self.generate_id(),
            ts=DEFAULT_TIMESTAMP + timedelta(seconds=rng.choice([0, 70, -90_000]) + rng.random()),
            tenant=rng.choice(TENANTS),
            user_id=f"user-{rng.randrange(3)}",
            response_id=self.generate_id().hex,
            billed_input_tokens=rng.randrange(1, 10_000),
        )
        return event.model_copy(update=PLACEHOLDER) if rng.random() < 0.3 else event

    def build_copy(self, event):
        rng, moved = self.rng, {"ts": event.ts + timedelta(seconds=self.rng.choice([-70, 3]))}
        corrected = {"event_revision": event.event_revision + 1, "tenant": rng.choice(TENANTS)}
        usage = {"usage_state": "complete", "billed_input_tokens": 500, "billed_output_tokens": 50}
        proxy = {"event_id": self.generate_id(), "service": "gateway", "tenant": None, "tags": {"via": "proxy"}}
        span = {"event_id": self.generate_id(), "from_span": "1" * 16, "feature": "from-span"}
        return event.model_copy(update=rng.choice([{}, moved, usage, corrected, corrected | moved, proxy, span]))

    def reprice_events(self):
        text = f'[[discount]]\nprovider = "openai"\npercent = {self.rng.randrange(1, 90)}\n'
        self.confirm_preview("/v1/rates/reprice", {"text": text, "from": "2026-03", "to": "2026-04"})

    def retag_events(self):
        old, new = self.choose_stored_event()["tenant"], f"moved-{self.rng.randrange(10**6)}"
        self.confirm_preview("/v1/corrections/retag", {"where": {"tenant": old}, "set": {"tenant": new}})

    def erase_user(self):
        event = self.choose_stored_event()
        self.confirm_preview("/v1/corrections/erase", event)
        sql = "SELECT count() FROM feed_entries WHERE tenant = {tenant:String} AND user_id = {user_id:String}"
        assert self.db.query_value(sql, event) == 0

    def merge_parts(self):
        for table in ("usage_raw", "hour_bumps", "feed_entries", "feed_counters"):
            self.db.execute(f"OPTIMIZE TABLE {table} FINAL")

    def choose_stored_event(self):
        sql = "SELECT DISTINCT tenant, user_id FROM usage_events WHERE user_id != '' ORDER BY ALL"
        return self.rng.choice(self.db.query_rows(sql))

    def confirm_preview(self, path, request):
        confirmation = self.api.post(f"{path}/preview", json=request).raise_for_status().json()["confirm"]
        self.api.post(path, json=request | confirmation | {"reason": "test"}).raise_for_status()

    def generate_id(self):
        return UUID(int=self.rng.getrandbits(128))


@pytest.mark.parametrize(
    ("seed", "round_count"), [(0, 1), *(pytest.param(seed, 3, marks=pytest.mark.slow) for seed in range(1, 4))]
)
def test_each_consumer_equals_the_ledger_after_random_operations(db, api, monkeypatch, seed, round_count):
    rng = random.Random(seed)
    ledger = RandomLedger(db, api, rng)
    consumers = [Consumer(db, limit=17), Consumer(db, tenant="acme")]
    if seed:
        monkeypatch.setattr(publishing, "MAX_COMPARED_ROWS", 20)
    ledger.store_batch()
    for _ in range(round_count):
        ledger.store_batch()
        for operation in rng.sample(ledger.operations, len(ledger.operations)):
            consumer = rng.choice(consumers)
            page = consumer.fetch_page()
            if rng.random() < 0.3:  # the consumer crashes before it stores the page
                lost_entries, page = page["events"], consumer.fetch_page()
                assert page["events"][: len(lost_entries)] == lost_entries
            consumer.apply_page(page)
            operation()
        for consumer in consumers:
            consumer.read_remaining()
            consumer.assert_equals_ledger()
    store_usage_events(db, ledger.sent_events)
    assert consumers[0].read_remaining() == []
