"""Event loss during a Kafka outage, and the producer's memory as its backlog grows. Needs Java and Maven.

python -m benchmarks.outage
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

# Lazy, so that the producer's process, which imports this module, does not count their memory.
lazy from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

import tokenbook
from tokenbook import attribution, delivery
lazy from tokenbook_console.local.apache_kafka import ApacheKafka
lazy from tokenbook_stream.kafka.topic import TopicAdmin

OUTAGE_CALLS = 5_000
CATCH_UP_TIMEOUT_SECONDS = 600
MAX_MEMORY_GROWTH_MIB = 10


def simulate_call(index: int) -> None:
    """Emit the records that the tap emits for one small chat call."""
    event = attribution.get_current_labels()
    event_id = delivery.generate_id()
    event.update(
        event_id=event_id, ts=delivery.format_current_time(), call_id=event_id, provider="openai", model="gpt-4o"
    )
    event.update(operation="chat", requested_model="gpt-4o", tenant=f"tenant-{index % 200}", feature="help-center")
    delivery.begin_call(event)
    event.update(status="ok", usage_state="complete", http_status=200, latency_ms=812.5, response_id=f"cmpl-{index}")
    event.update(billed_input_tokens=900 + index % 700, billed_output_tokens=index % 400)
    delivery.emit_event(event)


def init_producer(servers: str, topic: str, journal: Path) -> None:
    tokenbook.init(service="benchmark", kafka=servers, topic=topic, journal=journal)


def simulate_calls(count: int, duration_seconds: float = 0) -> float:
    """Return the duration of the slowest call in seconds."""
    max_seconds, started_at = 0.0, time.monotonic()
    for index in range(count):
        if duration_seconds:
            time.sleep(max(0, started_at + duration_seconds * (index + 1) / count - time.monotonic()))
        call_started_at = time.perf_counter()
        simulate_call(index)
        max_seconds = max(max_seconds, time.perf_counter() - call_started_at)
    return max_seconds


def read_peak_memory_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


def start_producer_process(servers: str, topic: str, directory: Path) -> ProcessPoolExecutor:
    """Create `topic`, and return a separate process, so that the measured memory and CPU are only the producer's."""
    TopicAdmin({"bootstrap.servers": servers}, topic).create_if_missing()
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("forkserver"), init_producer, (servers, topic, directory / topic)
    )


def count_distinct_events(servers: str, topic: str) -> int:
    keys = set()
    config = {"bootstrap.servers": servers, "group.id": "benchmark", "enable.partition.eof": True, "log_level": 0}
    with closing(Consumer(config)) as consumer:
        unread_partitions = set(consumer.list_topics(topic, 30).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread_partitions])
        while unread_partitions:
            for message in consumer.consume(10_000, 0.1):
                if (error := message.error()) and error.name() == "_PARTITION_EOF":
                    unread_partitions.discard(message.partition())
                elif not error and b'"status":"ok"' in (message.value() or b""):
                    keys.add(message.key())
    return len(keys)


def measure_outage_recovery(kafka: ApacheKafka, directory: Path, seconds: float) -> bool:
    with start_producer_process(kafka.servers, "outage", directory) as process:
        process.submit(simulate_calls, 1).result()
        process.submit(tokenbook.flush, CATCH_UP_TIMEOUT_SECONDS).result()
        kafka.kill()
        max_seconds = process.submit(simulate_calls, OUTAGE_CALLS, seconds).result()
        kafka.start()
        restarted_at = time.monotonic()
        process.submit(tokenbook.flush, CATCH_UP_TIMEOUT_SECONDS).result()
        catch_up_seconds = time.monotonic() - restarted_at
        received_count = count_distinct_events(kafka.servers, "outage") - 1
    print(f"Kafka killed for {seconds:g} s: {received_count:,} of {OUTAGE_CALLS:,} arrived,", end=" ")
    print(f"{catch_up_seconds:.1f} s after its restart")
    print(f"  slowest call: {max_seconds * 1000:.1f} ms")
    return received_count == OUTAGE_CALLS


def measure_producer_memory(kafka: ApacheKafka, directory: Path, event_count: int, *, is_kafka_down: bool) -> bool:
    state = "down" if is_kafka_down else "up"
    with start_producer_process(kafka.servers, state, directory) as process:
        if is_kafka_down:
            kafka.kill()
        cpu_seconds = process.submit(time.process_time).result()
        peaks = []
        for count in (event_count // 10, event_count - event_count // 10):
            process.submit(simulate_calls, count).result()
            process.submit(tokenbook.flush, 1 if is_kafka_down else CATCH_UP_TIMEOUT_SECONDS).result()
            peaks.append(process.submit(read_peak_memory_mib).result())
        journal_bytes = sum(path.stat().st_size for path in (directory / state).rglob("*.log"))
        kafka.start()
        process.submit(tokenbook.flush, CATCH_UP_TIMEOUT_SECONDS).result()
        cpu_seconds = process.submit(time.process_time).result() - cpu_seconds
        peaks.append(process.submit(read_peak_memory_mib).result())
        received_count = count_distinct_events(kafka.servers, state)
    cpu_per_event_us = cpu_seconds / event_count * 1e6
    print(f"Kafka {state}: {received_count:,} of {event_count:,} arrived, at {cpu_per_event_us:.1f} µs of CPU each")
    print(
        f"  peak MiB: {peaks[0]:.1f} at {event_count // 10:,}, {peaks[1]:.1f} at {event_count:,},"
        f" {peaks[2]:.1f} once shipped"
    )
    print(f"  journal: {journal_bytes / 2**20:,.0f} MiB")
    return received_count == event_count and peaks[2] - peaks[0] < MAX_MEMORY_GROWTH_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="the length of the outage")
    parser.add_argument("--events", type=int, default=1_000_000, help="the event count of the memory runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ApacheKafka(Path(directory) / "kafka") as kafka:
        passed = [measure_outage_recovery(kafka, Path(directory), options.seconds)]
        for is_kafka_down in (False, True):
            passed.append(measure_producer_memory(kafka, Path(directory), options.events, is_kafka_down=is_kafka_down))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
