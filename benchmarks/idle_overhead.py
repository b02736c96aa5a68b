"""The CPU that Tokenbook, langfuse and OpenLLMetry add to a call in a service that makes 2 calls a second.

    python -m benchmarks.idle_overhead

The meters, their settings and the fake server are those of `call_overhead`. Each meter runs in several processes, and
all processes run concurrently, since they mostly sleep. A process makes metered calls at random times, and as many
unmetered calls between them.

A process's overhead is the CPU difference between the two kinds of call on the calling thread, plus all CPU of its
other threads, native ones included, until every record is delivered. The run fails unless each meter delivers one
record for each metered call.
"""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.call_overhead import (
    METERS,
    PAIRS_PER_ROUND,
    OverheadBenchmark,
    ServiceProcess,
    print_heading,
    print_row,
    run_benchmark,
)
from tokenbook.prompts.sampler import LOAD_DECAY_SECONDS

CALLS_PER_SECOND = 2
PROCESSES_PER_METER = 5
# Leaves Tokenbook's prompt sampler with the load of a service that has always run at `CALLS_PER_SECOND`.
WARM_UP_PAIRS = round(CALLS_PER_SECOND * LOAD_DECAY_SECONDS)


class CallCosts(NamedTuple):
    """µs of CPU for each call in one process."""

    bare: float
    calling_thread: float
    other_threads: float


def measure_process(case: str, pair_count: int, service: ServiceProcess) -> CallCosts:
    background_before = service.send_request()
    bare, metered = service.send_request(case, False, pair_count, CALLS_PER_SECOND)
    background = (service.send_request() - background_before) / pair_count
    return CallCosts(bare * 1e6, (metered - bare) * 1e6, background * 1e6)


def measure_idle_overhead(case: str, pair_count: int, benchmark: OverheadBenchmark) -> None:
    meters = METERS * PROCESSES_PER_METER
    costs: dict[str, list[CallCosts]] = defaultdict(list)
    with ExitStack() as stack:
        services = [stack.enter_context(benchmark.start_service(meter)) for meter in meters]
        pool = stack.enter_context(ThreadPoolExecutor(len(services)))
        list(pool.map(lambda service: service.send_request(case, False, WARM_UP_PAIRS), services))
        for meter, cost in zip(meters, pool.map(partial(measure_process, case, pair_count), services), strict=True):
            benchmark.metered_calls[meter] += WARM_UP_PAIRS + pair_count
            costs[meter].append(cost)
    print(f"Medians, with quartiles, of {PROCESSES_PER_METER} processes that each make {pair_count} metered calls")
    print_heading("CPU added to a call, µs", "bare SDK")
    print_row("calling thread", "", {meter: [cost.calling_thread for cost in costs[meter]] for meter in METERS})
    print_row("other threads", "", {meter: [cost.other_threads for cost in costs[meter]] for meter in METERS})
    totals = {meter: [cost.calling_thread + cost.other_threads for cost in costs[meter]] for meter in METERS}
    print_row("whole process", f"{median(cost.bare for cost in costs['tokenbook']):,.0f}", totals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=100)
    parser.add_argument("--case", choices=PAIRS_PER_ROUND, default="small")
    parser.add_argument("--verbose", action="store_true", help="show what the meters log")
    options = parser.parse_args()
    measure = partial(measure_idle_overhead, options.case, options.seconds * CALLS_PER_SECOND)
    return run_benchmark(measure, options.verbose)


if __name__ == "__main__":
    sys.exit(main())
