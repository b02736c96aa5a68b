from collections import Counter

import pytest

from tests.chaos.audit import VIEWS, audit_ledger
from tests.chaos.calls import FINISHED, CallSequence
from tests.chaos.cluster import Cluster
from tests.chaos.faults import FAULT_KINDS, schedule_faults
from tests.chaos.run import run_chaos
from tests.support.clickhouse_server import ClickHouseServer
from tests.support.prerequisites import require_programs


@pytest.mark.slow
def test_no_fault_kind_loses_or_duplicates_events(tmp_path):
    require_programs("java", "mvn")
    result = run_chaos(tmp_path, seed=0, events=20_000, rounds=schedule_faults(0, len(FAULT_KINDS)))
    assert (result.lost_count, result.duplicate_count, result.mismatch_count, result.problems) == (0, 0, 0, [])
    assert result.finished_count > 19_990
    assert result.interrupted_count > 0


@pytest.mark.slow
def test_audit_detects_loss_when_a_worker_commits_before_storing(tmp_path, apache_kafka):
    with (
        ClickHouseServer(tmp_path / "clickhouse") as clickhouse,
        Cluster(tmp_path, apache_kafka, clickhouse, CallSequence(0, 300), commit_first=True) as cluster,
    ):

        def count_saved_offsets():
            return cluster.db.query_value("SELECT sum(next_offset) FROM consumer_offsets FINAL")

        cluster.start()
        cluster.db.execute("ALTER TABLE usage_raw ADD CONSTRAINT down CHECK part < 0")
        cluster.call_states.call_limit = 300
        cluster.wait_for(
            lambda: cluster.call_states.count_in_state(FINISHED) == 300 and count_saved_offsets(), "an early commit"
        )
        for worker in cluster.workers:
            worker.kill()
        unstored_count = count_saved_offsets()
        cluster.db.execute("ALTER TABLE usage_raw DROP CONSTRAINT down")
        cluster.workers[0].start()
        cluster.drain()
        result = audit_ledger(cluster)
    assert result.lost_count >= unstored_count > 0
    assert not result.passed
    for source in (*VIEWS, "the API", "the feed"):
        assert any(problem.startswith(source) for problem in result.problems)


def test_schedule_is_deterministic_and_has_each_kind_equally_often():
    rounds = schedule_faults(1, 60)
    assert rounds == schedule_faults(1, 60) != schedule_faults(2, 60)
    assert Counter(fault.kind.name for faults in rounds for fault in faults) == {kind.name: 10 for kind in FAULT_KINDS}
