"""One complete run, from an empty directory to the audit."""

import time
from functools import partial

from tests.chaos.audit import audit_ledger, count_sealed_periods
from tests.chaos.calls import FINISHED, CallSequence
from tests.chaos.cluster import Cluster
from tests.chaos.corrections import record_erasure, record_retag, wait_for_corrections
from tests.chaos.faults import inject_faults
from tests.support.clickhouse_server import ClickHouseServer
from tokenbook_console.local.apache_kafka import ApacheKafka


def run_chaos(directory, seed, events, rounds, *, sealed_rollups=(), commit_first=False, report_progress=print):
    """The audit waits for a worker's seal of each of `sealed_rollups`, because the corrections can delay them."""
    with (
        ClickHouseServer(directory / "clickhouse") as clickhouse,
        ApacheKafka(directory / "kafka") as broker,
        Cluster(directory, broker, clickhouse, CallSequence(seed, events), commit_first=commit_first) as cluster,
    ):
        cluster.start()
        started_at = time.monotonic()
        for round_number, faults in enumerate(rounds, 1):
            cluster.call_states.call_limit = events * round_number // len(rounds) - 1
            cluster.wait_for_progress()
            if round_number == 1:
                record_erasure(cluster)
            if round_number == len(rounds) // 2 + 1:
                record_retag(cluster)
            finished_before = cluster.call_states.count_in_state(FINISHED)
            inject_faults(cluster, faults)
            finished_count = cluster.call_states.count_in_state(FINISHED) - finished_before
            names = ", ".join(fault.kind.name for fault in faults)
            report_progress(
                f"{time.monotonic() - started_at:4.0f} s  {names}; {finished_count:,} calls during the round"
            )
        cluster.drain()
        wait_for_corrections(cluster)
        for rollup in sealed_rollups:
            cluster.wait_for(partial(count_sealed_periods, cluster.db, rollup), f"a seal of {rollup.name}")
        return audit_ledger(cluster)
