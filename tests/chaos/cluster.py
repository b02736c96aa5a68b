"""The producers, two workers and the API of a run, connected to a broker and a ClickHouse server."""

from contextlib import ExitStack, closing
from uuid import uuid4

from confluent_kafka.admin import AdminClient

from tests.chaos.calls import CallStateFile
from tests.chaos.feed import FeedConsumer
from tests.chaos.processes import RestartableProcess, ServiceProcess
from tests.ledger.budgets.builders import make_budget, store_budgets
from tests.support.console import build_auth_headers
from tests.support.kafka import fetch_committed_offsets, fetch_end_offsets
from tests.support.processes import wait_until
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.rollups import ROLLUPS

PRODUCER_COUNT = 3
SESSION_TIMEOUT_SECONDS = 3
ADMIN_TOKEN = "dummy-chaos-token"
WAIT_TIMEOUT_SECONDS = 180
# Unlike SYSTEM STOP MERGES, settings persist across a restart.
# Identical blocks are deduplicated, as on a replicated table.
UNMERGED_TABLES = ("usage_raw", "hour_bumps", *(rollup.table for rollup in ROLLUPS))
_NO_MERGE_SETTINGS = (
    "max_bytes_to_merge_at_max_space_in_pool = 0, parts_to_delay_insert = 100000, parts_to_throw_insert = 100000,"
    " non_replicated_deduplication_window = 1000"
)


class Cluster(ExitStack):
    def __init__(self, directory, broker, clickhouse, calls, *, commit_first=False):
        super().__init__()
        self.broker, self.clickhouse, self.calls = broker, clickhouse, calls
        self.name = f"chaos_{uuid4().hex}"
        state_file = directory / "call-states"
        self.call_states = CallStateFile(state_file, calls.count)
        url = f"{clickhouse.url}/{self.name}"
        self.db = Database.from_url(url)
        environment = {"TOKENBOOK_KAFKA": broker.servers, "TOKENBOOK_TOPIC": self.name, "TOKENBOOK_CLICKHOUSE": url}
        group = {"TOKENBOOK_GROUP": self.name, "TOKENBOOK_KAFKA_SESSION_TIMEOUT_MS": SESSION_TIMEOUT_SECONDS * 1000}
        module = "tests.chaos.commit_first_worker" if commit_first else "tokenbook_console"
        self.workers = [
            ServiceProcess(directory / f"worker-{index}.log", environment | group, "worker", module)
            for index in range(2)
        ]
        self.api = ServiceProcess(directory / "api.log", environment | {"TOKENBOOK_TOKEN": ADMIN_TOKEN}, "serve")
        self.feed_consumer = FeedConsumer(self.api.url, build_auth_headers(ADMIN_TOKEN))
        self.retagged_tenants, self.erased_users = {}, set()
        producer_environment = environment | {"TOKENBOOK_JOURNAL": directory / "journal"}
        arguments = ("tests.chaos.producer", state_file, calls.seed, calls.count, calls.start_minute)
        self.producers = [
            RestartableProcess(
                directory / f"producer-{index}.log", producer_environment, *arguments, index, PRODUCER_COUNT
            )
            for index in range(PRODUCER_COUNT)
        ]

    def start(self):
        self.enter_context(closing(self.db))
        prepare_ledger(self.db)
        for table in UNMERGED_TABLES:
            self.db.execute(f"ALTER TABLE {table} MODIFY SETTING {_NO_MERGE_SETTINGS}")
        store_budgets(self.db, make_budget("each-user", user_id="*"))  # so that the user rollups are sealed
        for process in (*self.workers, self.api, *self.producers):
            self.enter_context(process)
        self.enter_context(self.feed_consumer)
        self.wait_for(self._are_workers_ready, "the workers to start")

    def sum_committed_offsets(self):
        return sum(fetch_committed_offsets(self.broker.servers, self.name, self.name).values())

    def count_group_members(self):
        admin = AdminClient({"bootstrap.servers": self.broker.servers, "log_level": 0})
        futures = admin.describe_consumer_groups([self.name], request_timeout=WAIT_TIMEOUT_SECONDS)
        return len(futures[self.name].result().members)

    def wait_for_progress(self):
        """Wait until commits advance, so that the next fault hits an active pipeline and a stall fails the run."""
        self.wait_for(self._are_workers_ready, "the workers to recover")
        initial_offset_sum = self.sum_committed_offsets()
        self.wait_for(
            lambda: self.sum_committed_offsets() > initial_offset_sum or self._is_idle(), "commits to advance"
        )

    def drain(self):
        """Wait until the producers finish their remaining calls and the workers commit them all."""
        self.call_states.call_limit = self.calls.count
        self.wait_for(lambda: all(producer.exit_code == 0 for producer in self.producers), "the producers to finish")
        self.wait_for(self._is_caught_up, "the workers to catch up")
        self.wait_for(self.api.get_health_status, "the API")

    def wait_for(self, condition, description):
        def check_processes_and_condition():
            for process in (*self.workers, self.api, *self.producers):
                process.check_exit_code(allow_success=process in self.producers)
            return condition()

        try:
            wait_until(check_processes_and_condition, WAIT_TIMEOUT_SECONDS)
        except AssertionError as error:
            raise AssertionError(f"While waiting for {description}: {error}") from None

    def _are_workers_ready(self):
        return all(worker.get_health_status() == "ok" for worker in self.workers)

    def _is_caught_up(self):
        return self.sum_committed_offsets() == sum(fetch_end_offsets(self.broker.servers, self.name).values())

    def _is_idle(self):
        """On a slow machine, the producers may already have reached the call limit."""
        started_count = max(self.call_states.call_limit - PRODUCER_COUNT, 0)
        return all(self.call_states.states[:started_count]) and self._is_caught_up()
