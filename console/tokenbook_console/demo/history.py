"""Sends two months of synthetic history through the running pipeline, so that every dashboard page has data.

No event has the provider `openai`, so the reconciliation in `leak.py` stays exact.
"""

import csv
import io
import threading
from collections.abc import Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import msgspec
from rich.progress import track

from tokenbook_console.demo.billing import RATES, TokenCounts
from tokenbook_console.demo.history_app import HISTORY_DAYS
from tokenbook_console.demo.history_records import HistoryGenerator
from tokenbook_console.demo.runner import wait_until_stored
from tokenbook_console.local.stack import LocalStack
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.operations import OperationRequest
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.results import CheckName
from tokenbook_ledger.billing.closing.statements import Confirmation, close_month
from tokenbook_ledger.billing.reconciliation.report import reconcile_files
from tokenbook_ledger.periods import DAY, DateRange, Period, to_utc_midnight
from tokenbook_ledger.pricing import timeline
from tokenbook_ledger.pricing.card_file import read_card
from tokenbook_ledger.rates import changes
from tokenbook_ledger.rates.repricing import apply_pending_revisions
from tokenbook_ledger.storage.database import Database

RULES_FILE = Path(__file__).with_name("history_rules.toml")
"""The worker's alert rules. They have no channel."""

_RATE_CARD_FILE = Path(__file__).with_name("history_rates.toml")
_ACTOR = "demo"
# The built-in broker silently drops records beyond about 5 MB in each of its 4 partitions.
_MAX_UNSTORED_BYTES = 8_000_000
_LEAK_DAYS = 8
_TOKEN_CLASSES = ("input", "cache_read", "cache_write", "cache_write_1h", "output")
_NIGHTLY_EVALUATION_TOKENS = TokenCounts(uncached=2_600_000, output=240_000)
"""Billed on each of the last `_LEAK_DAYS` days, and never metered."""


def seed_history(stack: LocalStack, stop: threading.Event) -> None:
    """Block until all records are stored, or until shortly after `stop` is set."""
    db, now = stack.services.db, datetime.now(UTC)
    _apply_rates(db)
    generator, today = HistoryGenerator(now), to_utc_midnight(now.date())
    stack.services.publisher.publish([msgspec.json.encode(generator.build_malformed_record())])
    unstored_bytes = 0
    for days_ago in track(range(HISTORY_DAYS, -1, -1), "Sending two months of synthetic history", transient=True):
        if stop.is_set():
            return
        records = [msgspec.json.encode(record) for record in generator.generate_day(today - days_ago * DAY)]
        stack.services.publisher.publish(records)
        unstored_bytes += sum(map(len, records))
        if unstored_bytes > _MAX_UNSTORED_BYTES or not days_ago:
            wait_until_stored(stack, stop)
            unstored_bytes = 0
        if not days_ago and not stop.is_set():
            _reconcile_and_close_month(db, generator, now.date())


def _reconcile_and_close_month(db: Database, generator: HistoryGenerator, today: date) -> None:
    """Store Anthropic's bill, and close the latest month for which it is final."""
    end = today - DAY
    lines = {key: TokenCounts(**counts) for key, counts in generator.anthropic_tokens.items() if key[0] < end}
    lines |= {(end - days * DAY, "claude-haiku-4-5"): _NIGHTLY_EVALUATION_TOKENS for days in range(1, _LEAK_DAYS + 1)}
    reconcile_files(db, [Upload("anthropic_bill.csv", _build_bill_csv(lines))], OperationRequest(_ACTOR))
    month = DateRange.parse_month(f"{end.replace(day=1) - DAY:%Y-%m}")
    confirmation = Confirmation(tuple(CheckName), "The demo's history has deliberate gaps")
    close_month(db, month, _ACTOR, InvoiceOverrides(), confirmation=confirmation)


def _apply_rates(db: Database) -> None:
    """Must run before the events are sent, so that the worker prices each event only once."""
    card = read_card(
        _RATE_CARD_FILE.read_text("utf-8"), _RATE_CARD_FILE.name, timeline.load_timeline(db).current.list_prices
    )
    changes.activate_card(db, card, _ACTOR, "Price the vector index and the self-hosted reranker")
    list(apply_pending_revisions(db))
    entry = changes.propose_repricing(db, timeline.load_timeline(db), card, Period(), only_unpriced=True)
    changes.confirm_repricing(db, entry, card, _ACTOR, "Give earlier searches and reranks the same prices", None)
    list(apply_pending_revisions(db))


def _build_bill_csv(lines: Mapping[tuple[date, str], TokenCounts]) -> io.BytesIO:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(["date", "provider", "model", "token_class", "tokens", "cost"])
    for (day, model), tokens in sorted(lines.items()):
        for name, count, rate in zip(_TOKEN_CLASSES, tokens, RATES["anthropic", model], strict=False):
            if count:
                writer.writerow([day, "anthropic", model, name, count, f"{count * Decimal(rate) / 1_000_000:f}"])
    return io.BytesIO(output.getvalue().encode())
