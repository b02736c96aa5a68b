"""Events per CPU second of the worker, a baseline Faust agent and a passthrough consumer, on one Apache Kafka topic.

The runs are interleaved. Each consumer is a separate process with embedded ClickHouse, whose CPU is included. The
baseline agent reads only the first records, because its rate is constant and the rest would take minutes. For sizing,
the worker runs once more with ClickHouse in another process, over HTTP.

Usage: python -m benchmarks.throughput [--events N] [--rounds N] [--seed N]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import workload
from tests.support.clickhouse_server import ClickHouseServer
from tokenbook_console.launch import configure_allocators
from tokenbook_console.local.apache_kafka import ApacheKafka

TOPIC = "bench"
BASELINE_EVENT_COUNT = 50_000


def measure_throughput(module: str, servers: str, event_count: int, url: str = "") -> float:
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", f"benchmarks.{module}", servers, TOPIC, str(event_count), url or directory]
        result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    return result["events"] / result["cpu_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    configure_allocators()  # as the `tokenbook` command does; every consumer inherits the variables
    event_counts = {
        "real_worker": options.events,
        "baseline_agent": min(options.events, BASELINE_EVENT_COUNT),
        "passthrough_consumer": options.events,
    }
    rates: dict[str, list[float]] = {name: [] for name in event_counts}
    with tempfile.TemporaryDirectory() as directory, ApacheKafka(Path(directory, "kafka")) as kafka:
        records = workload.generate_records(options.events, seed=options.seed, duplicates=0.01, invalid=0.001)
        workload.populate_topic(kafka.servers, TOPIC, records)
        for _ in range(options.rounds):
            for name, event_count in event_counts.items():
                rates[name].append(measure_throughput(name, kafka.servers, event_count))
        with ClickHouseServer(Path(directory, "clickhouse")) as clickhouse:
            worker_only_rate = measure_throughput(
                "real_worker", kafka.servers, options.events, f"{clickhouse.url}/bench"
            )

    print(f"Events per CPU second: {options.events:,} events, seed {options.seed}, median of {options.rounds} (range)")
    for name, samples in rates.items():
        ratios = [worker_rate / rate for worker_rate, rate in zip(rates["real_worker"], samples, strict=True)]
        ratio = f"worker is {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:20} {median(samples):9,.0f} ({min(samples):,.0f} to {max(samples):,.0f})", end="  ")
        print("" if name == "real_worker" else ratio)
    print(f"The worker without ClickHouse's share, once: {worker_only_rate:,.0f}")


if __name__ == "__main__":
    main()
