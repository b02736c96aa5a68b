"""Times every page and read command through the real console, on a small and on a large ledger.

Each row is the first request of its kind, on a ledger of `large_ledger`. CPU seconds are those of the console, embedded
ClickHouse and the command together. A command uses the running console; `startup` times one that starts its own.

`--directory` reuses a ledger of `large_ledger`. It is migrated and sealed first, and receives rules, alerts and a bill.

Usage: python -m benchmarks.features [--events N N | --directory DIRECTORY] [--only REGEX]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx2

from benchmarks import workload
from benchmarks.large_ledger import populate_ledger, wait_for_merges
from tokenbook_console.api.context import Services
from tokenbook_console.local.builtin_broker import BuiltinBroker
from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_console.publisher import Publisher
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import create_listener, serve_in_background
from tokenbook_ledger.access.tokens import TokenStore, generate_secret
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.rule_file import RulesFile
from tokenbook_ledger.periods import DAY
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sealer import seal_finished_periods
from tokenbook_stream.kafka.topic import TopicAdmin

type Operations = Iterator[tuple[str, Callable[[], object]]]

DEFAULT_RULES = Path(__file__).parents[1] / "deploy/rules.toml"
# A page's default period is the last 30 days. The tenants are the largest one and a typical one.
FILTERED_PAGES = ("/", "/explore", "/calls", "/filter-values", "/runs", "/runs/findings", "/rag")
PAGE_FILTERS = ("", "?tenant=tenant-1", "?tenant=tenant-5000", "?since=24h")
OTHER_PAGES = (
    *(f"/explore?group_by={names}" for names in ("model", "day", "tenant,feature", "tenant,model", "user_id")),
    *("/explore?group_by=user_id&tenant=tenant-1", "/explore?since=7d&compare=previous", "/calls?calls.sort=-cost"),
    *("/filter-values?field=tenant&search=12", "/filter-values?field=user_id&search=12"),
    *("/calls/{event_id}?ts={ts}", "/calls/{event_id}", "/trace?id={trace_id}"),
    *("/runs?run_agent=agent-3&min_cost_usd=0.2", "/runs?unit=session", "/runs?runs.sort=-calls", "/runs?tool=tool-3"),
    *("/alerts", "/budgets", "/pipeline", "/rates", "/months", "/audit", "/tokens", "/docs"),
)
API_PATHS = (
    *(f"/v1/usage?group_by={names}&limit=100" for names in ("tenant", "model", "user_id", "tags.k")),
    *("/v1/usage?group_by=user_id&since=30d&limit=10", "/v1/usage?group_by=tenant&since=15m&compare=1d"),
    # Only raw rows have a status, so the second request bypasses the rollups.
    *(f"/v1/usage?group_by=tenant,feature&since=30d&limit=100{query}" for query in ("", "&status!=refused")),
    *("/v1/events?limit=100", "/v1/traces/{trace_id}", "/v1/runs", "/v1/rag?since=30d", "/v1/budgets", "/v1/status"),
)
COMMANDS = (
    *("report --by tenant", "report --by user_id --since 30d --limit 10", "report --since 15m --compare 1d"),
    *("trace {trace_id}", "runs", "rag", "rag segments", "rag answers", "rag advice", "rag calibrate"),
    *("alerts list", "alerts history", "budgets list", "budgets status", "rates list", "rates explain {event_id}"),
    *("bills list", "corrections list", "dead-letters", "alerts backtest --rules {rules}"),
)
BILL_PAGES = ("/reconciliation", "/months/{month}")
_BUDGETS_TOML = '[[budget]]\nname = "each-tenant"\ntenant = "*"\nlimit_usd = 1000\nperiod = "month"\n'
_BILL_SQL = """
SELECT toDate(hour) AS date, provider, model, sum(billed_cost_usd) AS cost FROM usage_hourly
WHERE provider = 'openai' AND hour < today() GROUP BY ALL
"""
_EVENT_SQL = """
SELECT event_id, formatDateTime(ts, '%FT%T.%fZ') AS time, trace_id FROM usage_raw
WHERE ts >= (SELECT min(hour) FROM hour_bumps) + INTERVAL 15 DAY ORDER BY ts LIMIT 1
"""
_WINDOWS = ("5m", "15m", "1h", "1d")
_THRESHOLDS_BY_MEASURE = {
    "billed_cost_usd": 1000,
    "error_rate": 0.9,
    "calls": 10**6,
    "cancelled_share": 0.9,
    "billed_tokens": 10**9,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    ledgers = parser.add_mutually_exclusive_group()
    ledgers.add_argument("--events", type=int, nargs="+", default=[1_000_000, 100_000_000])
    ledgers.add_argument("--directory", type=Path)
    parser.add_argument("--only", type=re.compile, default="", help="time the operations whose name matches")
    options = parser.parse_args()
    print(f"{'events':>12}  {'operation':64}{'seconds':>8}{'CPU':>8}")
    measure_operations(iter_standalone_operations(), "", options.only)
    with tempfile.TemporaryDirectory() as temp_directory:
        for db in iter_ledgers(options.directory, options.events, Path(temp_directory)):
            size = f"{db.query_value('SELECT count() FROM usage_raw'):,}"
            measure_operations(iter_ledger_operations(db, Path(temp_directory), options.only), size, options.only)


def iter_ledgers(directory: Path | None, event_counts: list[int], temp_directory: Path) -> Iterator[Database]:
    if directory:
        with closing(Database.from_directory(directory)) as db:
            prepare_ledger(db)
            seal_finished_periods(db, "hour", "day")
            wait_for_merges(db)
            yield db
        return
    for event_count in event_counts:
        with closing(Database.from_directory(temp_directory / "clickhouse", f"ledger_{event_count}")) as db:
            print(f"Generating {event_count:,} events over 30 days...", file=sys.stderr)
            populate_ledger(db, event_count)
            yield db


def measure_operations(operations: Operations, size: str, name_pattern: re.Pattern[str]) -> None:
    """A failed operation, such as one that exceeds a query limit, does not stop the others."""
    for name, operation in operations:
        if name_pattern.search(name):
            cpu, started_at, failure = sum(os.times()[:4]), time.perf_counter(), ""
            try:
                operation()
            except httpx2.HTTPStatusError as error:
                failure = f"  FAILED with status {error.response.status_code}"
            except httpx2.TransportError as error:  # the console closes a connection after an unexpected error
                failure = f"  FAILED with {error!r}"
            except subprocess.CalledProcessError as error:
                failure = f"  FAILED with exit code {error.returncode}"
            seconds = time.perf_counter() - started_at
            print(f"{size:>12}  {name:64}{seconds:8.2f}{sum(os.times()[:4]) - cpu:8.2f}{failure}", flush=True)


def run_cli(*arguments: object) -> None:
    command = [sys.executable, "-m", "tokenbook_console", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def iter_standalone_operations() -> Operations:
    yield "tokenbook --help", partial(run_cli, "--help")
    yield "tokenbook estimate", partial(run_cli, "estimate", "--system", 900, "--model", "gpt-4o")
    yield "tokenbook demo --once", partial(run_cli, "demo", "--once")


def iter_ledger_operations(db: Database, temp_directory: Path, name_pattern: re.Pattern[str]) -> Operations:
    data_directory, rules_path = DataDirectory(temp_directory / "stack"), temp_directory / "rules.toml"
    rules_path.write_text(f"{DEFAULT_RULES.read_text('utf-8')}\n{_BUDGETS_TOML}", "utf-8")
    Evaluator(db, RulesFile(rules_path)).run_round()
    (event,) = db.query_rows(_EVENT_SQL)
    values = event | {"ts": event["time"], "rules": DEFAULT_RULES, "month": f"{datetime.now(UTC) - 15 * DAY:%Y-%m}"}
    with serve_console(db, data_directory) as http:

        def request_path(path: str) -> None:
            http.get(path.format_map(values)).raise_for_status()

        for path in (*(page + query for page in FILTERED_PAGES for query in PAGE_FILTERS), *OTHER_PAGES):
            yield f"page {path}", partial(request_path, path)
        for path in API_PATHS:
            yield f"GET {path}", partial(request_path, path)
        for scrape in ("first", "next"):
            yield f"GET /metrics, {scrape} scrape", partial(request_path, "/metrics")
        for command in COMMANDS:
            arguments = [word.format_map(values) for word in command.split()]
            yield f"tokenbook {command}", partial(run_cli, *arguments, "--data", data_directory.path)
        for line_count in (2000, 20_000):
            if name_pattern.search(name := f"POST /v1/events, {line_count:,} lines"):
                body = b"\n".join(record.value for record in workload.generate_records(line_count))
                yield name, lambda body=body: http.post("/v1/events", content=body).raise_for_status()
        names = {path: f"page {path}, with a bill" for path in BILL_PAGES}
        if any(map(name_pattern.search, names.values())):
            files = {"file": ("bill.csv", db.query_frame(_BILL_SQL).write_csv())}
            http.post("/v1/reconciliation", files=files).raise_for_status()
            yield from ((name, partial(request_path, path)) for path, name in names.items())
    for count in (100, 1000):
        rules_path.write_text(generate_rules_toml(count), "utf-8")
        yield f"one round of {count:,} rules and budgets", Evaluator(db, RulesFile(rules_path)).run_round


@contextmanager
def serve_console(db: Database, data_directory: DataDirectory) -> Iterator[httpx2.Client]:
    """Serve the console as `tokenbook up` does, but without a worker."""
    with ExitStack() as stack:
        broker, token = stack.enter_context(BuiltinBroker()), generate_secret()
        publisher = stack.enter_context(closing(Publisher({"bootstrap.servers": broker.servers}, "features")))
        TopicAdmin(publisher.kafka, publisher.topic).create_if_missing()
        publisher.publish([b"connects"])
        services, listener = Services(db, publisher, TokenStore(db, token)), create_listener("127.0.0.1", 0)
        stack.enter_context(data_directory.acquire_lock())
        stack.enter_context(serve_in_background(create_app(services, for_owner=True), data_directory.create_listener()))
        stack.enter_context(serve_in_background(create_app(services), listener))
        url, headers = f"http://127.0.0.1:{listener.getsockname()[1]}", {"Authorization": f"Bearer {token}"}
        yield stack.enter_context(httpx2.Client(base_url=url, headers=headers, timeout=None, trust_env=False))


def generate_rules_toml(count: int) -> str:
    """Generate `count` entries: a rule and a budget per tenant. The limits are high, so that no alert fires."""
    measures, entries = list(_THRESHOLDS_BY_MEASURE.items()), []
    for index in range(count // 2):
        (measure, threshold), window = measures[index % len(measures)], _WINDOWS[index % len(_WINDOWS)]
        entries += [
            f'[[rule]]\nname = "rule-{index}"\nmeasure = "{measure}"\nwindow = "{window}"\nabove = {threshold}',
            f'min_calls = 20\nwhere = {{ tenant = "tenant-{index + 1}" }}',
            f'[[budget]]\nname = "budget-{index}"\ntenant = "tenant-{index + 1}"\nlimit_usd = 1000000',
            f'period = "{"day" if index % 2 else "month"}"',
        ]
    return "\n".join(entries)


if __name__ == "__main__":
    main()
