"""The faults, and a seeded schedule of them."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.chaos.cluster import PRODUCER_COUNT, SESSION_TIMEOUT_SECONDS
from tests.chaos.processes import suspend_process

_MAX_CONCURRENT_FAULTS = 3


def _kill_and_restart(_, process, seconds):
    process.kill()
    time.sleep(seconds)
    process.start()


def _suspend_and_resume(_, process, seconds):
    with suspend_process(process):
        time.sleep(seconds)


def _suspend_until_evicted(cluster, worker, seconds):
    with suspend_process(worker):
        time.sleep(SESSION_TIMEOUT_SECONDS)
        worker_count = len(cluster.workers)
        cluster.wait_for(lambda: cluster.count_group_members() < worker_count, "the group to evict a suspended worker")
        time.sleep(seconds)


class FaultKind(NamedTuple):
    name: str
    action: Callable
    get_targets: Callable
    components: set[str]
    min_duration_seconds: float = 0.5


FAULT_KINDS = (
    FaultKind("producer killed", _kill_and_restart, lambda cluster: cluster.producers, {"producer"}),
    FaultKind("worker killed", _kill_and_restart, lambda cluster: cluster.workers, {"worker"}),
    FaultKind("broker killed", _kill_and_restart, lambda cluster: [cluster.broker], {"broker"}),
    FaultKind("ClickHouse killed", _kill_and_restart, lambda cluster: [cluster.clickhouse], {"clickhouse"}),
    FaultKind("ClickHouse suspended", _suspend_and_resume, lambda cluster: [cluster.clickhouse], {"clickhouse"}, 1.5),
    # The broker must stay up, to reassign the worker's partitions.
    FaultKind("worker suspended", _suspend_until_evicted, lambda cluster: cluster.workers, {"worker", "broker"}, 1.0),
)


class Fault(NamedTuple):
    kind: FaultKind
    target_index: int
    delay_seconds: float
    duration_seconds: float

    def inject(self, cluster):
        targets = self.kind.get_targets(cluster)
        time.sleep(self.delay_seconds)
        self.kind.action(cluster, targets[self.target_index % len(targets)], self.duration_seconds)


def schedule_faults(seed, count):
    """Return rounds of concurrent faults. Every kind occurs once before any occurs again."""
    rng = random.Random(seed)
    rounds, remaining_kinds = [], []
    for _ in range(count):
        remaining_kinds = remaining_kinds or rng.sample(FAULT_KINDS, len(FAULT_KINDS))
        kind = remaining_kinds.pop()
        fault = Fault(
            kind,
            rng.randrange(2 * PRODUCER_COUNT),
            rng.uniform(0, 1),
            kind.min_duration_seconds + rng.uniform(0, 2),
        )
        last_round = rounds[-1] if rounds else []
        has_conflict = any(kind.components & other.kind.components for other in last_round)
        if 0 < len(last_round) < _MAX_CONCURRENT_FAULTS and not has_conflict:
            last_round.append(fault)
        else:
            rounds.append([fault])
    return rounds


def inject_faults(cluster, faults):
    """Block until every target is restarted or resumed."""
    with ThreadPoolExecutor(len(faults)) as pool:
        list(pool.map(lambda fault: fault.inject(cluster), faults))
