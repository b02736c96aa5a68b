"""A consumer of the feed that keeps both a table of events and running sums."""

import json
from collections import Counter
from decimal import Decimal

from tokenbook_ledger.feed.pages import read_page
from tokenbook_ledger.feed.results import FeedEntry
from tokenbook_ledger.reporting.events import query_events
from tokenbook_ledger.reporting.results import EventFields
from tokenbook_ledger.reporting.usage import UsageQuery

COMPARED_FIELDS = frozenset(EventFields.model_fields)


class Consumer:
    def __init__(self, db, **query_fields):
        self.db, self.query = db, UsageQuery(**query_fields)
        self.cursor = "start"
        self.events, self.costs, self.entry_ids = {}, Counter(), set()

    def fetch_page(self):
        return json.loads(read_page(self.db, self.query, self.cursor))

    def apply_page(self, page):
        for entry in map(FeedEntry.model_validate, page["events"]):
            assert entry.entry_id not in self.entry_ids
            self.entry_ids.add(entry.entry_id)
            self.costs[entry.tenant] += entry.billed_cost_usd or Decimal(0)
            key = (entry.ts, entry.event_id)
            assert (key in self.events) == (entry.sign < 0)
            if entry.sign > 0:
                self.events[key] = entry.model_dump(include=COMPARED_FIELDS)
            else:
                del self.events[key]
        self.cursor = page["next_cursor"]

    def read_remaining(self):
        """Return the entries up to the end of the feed."""
        entries, has_more = [], True
        while has_more:
            self.apply_page(page := self.fetch_page())
            entries += page["events"]
            has_more = page["has_more"]
        return entries

    def assert_equals_ledger(self):
        query = UsageQuery(filters=self.query.filters, period=self.query.period, tenant=self.query.tenant)
        events, expected_costs = query_events(self.db, query), Counter()
        for event in events:
            expected_costs[event.tenant] += event.billed_cost_usd or Decimal(0)
        assert self.events == {(row.ts, row.event_id): row.model_dump(include=COMPARED_FIELDS) for row in events}
        assert self.costs == expected_costs


def summarize_entries(entries):
    return [(entry["sign"], entry["tenant"], Decimal(entry["billed_cost_usd"] or 0)) for entry in entries]
