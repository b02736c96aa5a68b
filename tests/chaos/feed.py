"""A consumer of the event feed that runs throughout the faults, and sums its entries by tenant."""

import threading
from collections import defaultdict
from decimal import Decimal

import httpx2

_POLL_INTERVAL_SECONDS = 2
_PAGE_SIZE = 10_000


class FeedConsumer:
    def __init__(self, url, headers):
        self._client = httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=120)
        self._cursor = "start"
        self._totals = defaultdict(lambda: [0, Decimal(0)])
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_polling()
        self._client.close()

    def read_final_totals(self):
        """Read to the end of the feed. Return the call count and the cost of each tenant that has either."""
        self._stop_polling()
        while self._read_page():
            pass
        return {tenant: tuple(total) for tenant, total in self._totals.items() if any(total)}

    def _stop_polling(self):
        self._stop.set()
        self._thread.join()

    def _poll_until_stopped(self):
        has_more = False
        while not self._stop.wait(0 if has_more else _POLL_INTERVAL_SECONDS):
            try:
                has_more = self._read_page()
            except httpx2.HTTPError:
                has_more = False

    def _read_page(self):
        response = self._client.get("/v1/events", params={"cursor": self._cursor, "limit": _PAGE_SIZE})
        page = response.raise_for_status().json()
        for entry in page["events"]:
            total = self._totals[entry["tenant"]]
            total[0] += entry["sign"]
            total[1] += Decimal(entry["billed_cost_usd"] or 0)
        self._cursor = page["next_cursor"]
        return page["has_more"]
