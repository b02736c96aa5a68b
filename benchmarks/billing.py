"""Reconciling, export, re-pricing and corrections through the command line, at a typical size and ten times that.

Usage: python -m benchmarks.billing [--rows N] [--events N] [--seed N]

Each command starts its own console and embedded ClickHouse, so its time and memory include them and their start-up.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

# Only the subprocesses import these: see `run_in_subprocess`.
lazy import chdb

from benchmarks import workload
lazy from tokenbook_console.local.data_directory import DataDirectory
lazy from tokenbook_console.local.ledger import open_ledger, prepare_ledger
lazy from tokenbook_ledger.ingestion.pipeline import Pipeline
lazy from tokenbook_ledger.ingestion.topic import Fetch
lazy from tokenbook_ledger.storage.sealer import seal_finished_periods

SAMPLE_EVENT_COUNT = 20_000
MONTH_ARGUMENTS = ("--from", "2026-12", "--to", "2027-01")
MONTH_SECONDS = 31 * 86_400
START_TIME_SQL = f"toDateTime('{workload.START_TIME:%F}', 'UTC')"
# Both queries take `rows` and `seed`. The AWS report has a row per hour and resource; one row in twenty is Bedrock's.
BILL_QUERIES = {
    "OpenRouter activity": f"""
        SELECT concat('gen-', hex(cityHash64(number, {{seed:UInt32}}) AS draw)) AS generation_id,
            {START_TIME_SQL} + intDiv(number * {MONTH_SECONDS}, {{rows:UInt64}}) AS created_at,
            toDecimal64(draw % 9000, 6) / 1000000 AS cost_total, draw % 20011 AS tokens_prompt,
            draw % 997 AS tokens_completion, concat('vendor/model-', toString(draw % 13)) AS model_permaslug,
            concat('key-', toString(draw % 5)) AS api_key_name""",
    "AWS report": f"""
        SELECT {START_TIME_SQL} + number % 744 * 3600 AS line_item_usage_start_date,
            line_item_usage_start_date + 3600 AS line_item_usage_end_date,
            toString(1e11 + (intDiv(number, 744) AS resource) % 7) AS line_item_usage_account_id,
            'Usage' AS line_item_line_item_type, 'USD' AS line_item_currency_code,
            if(resource % 20 = 0, 'AmazonBedrock', 'AmazonEC2') AS line_item_product_code,
            if(resource % 20 = 0, concat('USE1-Nova', ['Pro', 'Lite', 'Micro'][resource % 3 + 1], '-input-tokens'),
                concat('USE1-BoxUsage:m', toString(resource % 211))) AS line_item_usage_type,
            concat('arn:aws:service:us-east-1:resource/', hex(cityHash64(resource))) AS line_item_resource_id,
            if(resource % 20 = 0, '1K tokens', 'Hrs') AS pricing_unit,
            cityHash64(number, {{seed:UInt32}}) % 5000 AS line_item_usage_amount,
            toDecimal64(line_item_usage_amount, 8) / 1250 AS line_item_unblended_cost""",
}
# OpenAI has about half of the events.
DISCOUNTED_PROVIDERS = {
    "OpenAI": ["openai"],
    "all providers": sorted({provider for provider, _, _ in workload.CHAT_MODELS}),
}
# The largest tenant has a tenth of the events.
CORRECTIONS = {
    "retag of the largest tenant": ("retag", "--where", "tenant=tenant-0", "--set", "tenant=acme"),
    "erase of one of its users": ("erase", "--tenant", "tenant-0", "--user-id", "u0-1"),
}
# Copies of the sample, each with new ids and shifted by up to an hour.
COPY_SAMPLE_SQL = """
    INSERT INTO usage_raw SELECT * EXCEPT number REPLACE (
        generateUUIDv4() AS event_id, ts + toIntervalMillisecond(rand() % 3600000) AS ts,
        concat('req_', lower(hex(randomString(12)))) AS request_id,
        lower(hex(cityHash64(trace_id, number))) AS trace_id)
    FROM (SELECT * FROM sample WHERE toDayOfMonth(ts) = {day:UInt8}) AS s, numbers({copies:UInt32}) AS n"""


def populate_ledger(data_directory: Path, event_count: int, seed: int) -> None:
    with closing(open_ledger(DataDirectory(data_directory), None)) as db:
        prepare_ledger(db)
        span = timedelta(seconds=MONTH_SECONDS - 3600)
        values = [value for _, value in workload.generate_records(SAMPLE_EVENT_COUNT, seed=seed, span=span)]
        Pipeline(db).store_fetches([Fetch("bench", 0, list(range(SAMPLE_EVENT_COUNT)), values, SAMPLE_EVENT_COUNT)])
        db.execute("CREATE TABLE sample ENGINE = Memory AS SELECT * FROM usage_raw")
        for day in range(1, 32):
            db.execute(COPY_SAMPLE_SQL, {"day": day, "copies": event_count // SAMPLE_EVENT_COUNT - 1})
        db.execute("INSERT INTO hour_bumps (hour, bumps) SELECT DISTINCT toStartOfHour(ts), 1 FROM usage_raw")
        seal_finished_periods(db, "hour", "day")
        while db.query_value("SELECT count() FROM system.merges"):
            time.sleep(0.5)


def write_bill(path: Path, select: str, row_count: int, seed: int) -> None:
    sql = f"{select} FROM numbers({row_count}) SETTINGS session_timezone = 'UTC'"
    path.write_bytes(chdb.query(sql, "CSVWithNames", params={"rows": row_count, "seed": seed}).bytes())


def run_in_subprocess(function: Callable[..., None], *arguments: object) -> None:
    """Keep this process small, because a command's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def measure_command(label: str, data_directory: Path, *arguments: str | Path, expected_exit_code: int = 0) -> None:
    command = [Path(sys.executable).with_name("tokenbook"), *arguments, "--data", data_directory]
    with tempfile.TemporaryFile("w+") as stderr_file:
        started = time.perf_counter()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=stderr_file)
        _, status, usage = os.wait4(child.pid, 0)
        wall_seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        if child.returncode != expected_exit_code:
            stderr_file.seek(0)
            sys.exit(f"{label} exited {child.returncode}: {stderr_file.read()}")
    peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{label:60} {wall_seconds:6.1f} s wall {cpu_seconds:6.1f} s CPU {peak_mib:6,.0f} MiB", flush=True)


def run_on_copy(label: str, data_directory: Path, *arguments: str | Path) -> None:
    """Measure a confirmed change on a copy of the ledger, so that it does not pay for the merges of an earlier one."""
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(data_directory / "clickhouse", Path(directory, "clickhouse"), symlinks=True)
        measure_command(label, Path(directory), *arguments, "--yes", "--reason", "A benchmark")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the row count of the larger bills")
    parser.add_argument("--events", type=int, default=10_000_000, help="the event count of the larger ledger")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"Seed {options.seed}")
    for row_count, event_count in ((options.rows // 10, options.events // 10), (options.rows, options.events)):
        with tempfile.TemporaryDirectory() as directory:
            data_directory, bill, card = Path(directory), Path(directory, "bill.csv"), Path(directory, "card.toml")
            event_count = max(event_count // SAMPLE_EVENT_COUNT, 1) * SAMPLE_EVENT_COUNT
            run_in_subprocess(populate_ledger, data_directory, event_count, options.seed)
            for bill_name, select in BILL_QUERIES.items():
                run_in_subprocess(write_bill, bill, select, row_count, options.seed)
                label = f"reconcile, {bill_name}, {row_count:,} rows"
                measure_command(label, data_directory, "reconcile", bill, expected_exit_code=1)
            measure_command(f"close --preview, {event_count:,} events", data_directory, "close", "2026-12", "--preview")
            for export_format in ("csv", "parquet", "focus"):
                label = f"export {export_format}, {event_count:,} events"
                measure_command(label, data_directory, "export", *MONTH_ARGUMENTS, "--format", export_format)
            for name, providers in DISCOUNTED_PROVIDERS.items():
                card.write_text("".join(f'[[discount]]\nprovider = "{id_}"\npercent = 10\n' for id_ in providers))
                label = f"reprice with its preview, {name}, {event_count:,} events"
                run_on_copy(label, data_directory, "rates", "reprice", *MONTH_ARGUMENTS, "--card", card)
            for name, arguments in CORRECTIONS.items():
                run_on_copy(f"{name}, {event_count:,} events", data_directory, *arguments)


if __name__ == "__main__":
    main()
