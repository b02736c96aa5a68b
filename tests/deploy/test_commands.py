"""Runs the deployment files' commands and probes as local processes, replacing only addresses and paths."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from decimal import Decimal

import httpx2
import pytest
from confluent_kafka.admin import AdminClient

from tests.console.otlp.spans import CHAT_ATTRIBUTES, build_export_request, merge_requests
from tests.deploy.files import DEPLOY_DIRECTORY, SECRETS, load_compose_services, load_containers
from tests.support.clickhouse_server import ClickHouseServer
from tests.support.console import build_auth_headers
from tests.support.kafka import fetch_committed_offsets, fetch_end_offsets
from tests.support.ledger import DEFAULT_COST, make_usage_event
from tests.support.prerequisites import require_programs
from tests.support.processes import TOKENBOOK_COMMAND, run_tokenbook, start_tokenbook_process, wait_until
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.ports import LOOPBACK, find_free_port
from tokenbook_schemas.limits import DEFAULT_TOPIC

CALL_COUNT = 400
# It runs before Kafka does, so that only the sidecar can deliver its event.
CRASHING_SERVICE_SCRIPT = """
import os, signal, tokenbook
tokenbook.record("pinecone", category="vector_search", cost_usd="0.25")
os.kill(os.getpid(), signal.SIGKILL)
"""


class LocalHost:
    def __init__(self, directory):
        self.directory = directory
        self.ports = {port: find_free_port() for port in (19092, 9092, 9093, 8123, 8710, 8711, 8712)}

    def localize(self, text):
        text = re.sub(r"\b(kafka|clickhouse|console)(?=:\d)|0\.0\.0\.0", LOOPBACK, str(text))
        text = re.sub(r"\b\d{4,5}\b", lambda port: str(self.ports.get(int(port[0]), port[0])), text)
        text = text.replace("/etc/tokenbook", str(DEPLOY_DIRECTORY))
        return text.replace("/var/lib/tokenbook", str(self.directory / "journal"))

    def localize_environment(self, environment):
        return {name: self.localize(value) for name, value in environment.items()}

    def start(self, name, arguments, variables):
        log = self.directory / f"{name}.log"
        return start_tokenbook_process(log, *map(self.localize, arguments), env=self.localize_environment(variables))

    def is_probe_passing(self, container, probe):
        action = probe.get("httpGet") or probe["tcpSocket"]
        [port] = [entry["containerPort"] for entry in container["ports"] if entry["name"] == action["port"]]
        try:
            response = httpx2.get(self.localize(f"http://{LOOPBACK}:{port}{action.get('path', '')}"), trust_env=False)
        except httpx2.TransportError:
            return False
        return response.is_success or "tcpSocket" in probe


def build_broker_properties(host, environment):
    """Convert environment variables to broker properties, as the Kafka image does."""
    properties = {name.removeprefix("KAFKA_").lower().replace("_", "."): value for name, value in environment.items()}
    del properties["log.dirs"]
    return host.localize_environment(properties)


def send_spans_and_events(api):
    """Send a span for every call and an event for every second call, all twice. Most pairs reach different workers."""
    response_ids = [f"chatcmpl-{index:020}" for index in range(CALL_COUNT)]
    attributes = [CHAT_ATTRIBUTES | {"gen_ai.response.id": response_id} for response_id in response_ids]
    spans = merge_requests(*map(build_export_request, attributes))
    lines = "\n".join(make_usage_event(response_id=response_id).model_dump_json() for response_id in response_ids[::2])
    for _ in range(2):
        api.post("/v1/traces", json=spans).raise_for_status()
        api.post("/v1/events", content=lines).raise_for_status()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Assert that the working directory stays empty, because it is read-only in a container."""
    require_programs("java", "mvn")
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield LocalHost(tmp_path)
    assert os.listdir() == []


@pytest.mark.slow
def test_deployed_roles_count_spans_events_and_the_spend_of_a_killed_service(host):
    """Compose's worker and Kubernetes' share the topic. The other roles have equal commands, so each runs once."""
    compose, kubernetes = load_compose_services(), load_containers()
    for name in ("migrate", "console", "gateway"):
        assert kubernetes[name]["args"] == compose[name]["command"]
    worker_environment = compose["worker"]["environment"]
    clickhouse = ClickHouseServer(host.directory / "clickhouse")
    host.ports[8123] = clickhouse.port
    pod = LocalHost(host.directory)
    pod.ports = host.ports | {8711: find_free_port()}
    producer_environment = {"TOKENBOOK_KAFKA": "127.0.0.1:9092"}

    def build_environment(name):
        return producer_environment | {variable["name"]: variable["value"] for variable in kubernetes[name]["env"]}

    *runner, _, _ = kubernetes["service"]["command"][1:]
    service = [*TOKENBOOK_COMMAND, *runner, sys.executable, "-c", CRASHING_SERVICE_SCRIPT]
    crashed = subprocess.run(service, env=os.environ | host.localize_environment(build_environment("service")))
    assert crashed.returncode == -signal.SIGKILL

    with ExitStack() as exit_stack:
        start = exit_stack.enter_context
        start(clickhouse)
        properties = build_broker_properties(host, compose["kafka"]["environment"])
        with host.start("migrate", compose["migrate"]["command"], compose["migrate"]["environment"]) as migration:
            start(ApacheKafka(host.directory / "kafka", host.ports[9092], properties=properties))
            assert migration.wait(120) == 0
        provider = start(FakeProvider())
        gateway_environment = compose["gateway"]["environment"] | {
            "TOKENBOOK_GATEWAY_UPSTREAMS": f"anthropic={provider.url}"
        }
        roles = [
            start(host.start("worker", compose["worker"]["command"], worker_environment)),
            start(pod.start("pod-worker", kubernetes["worker"]["args"], worker_environment)),
            start(host.start("console", compose["console"]["command"], compose["console"]["environment"])),
            start(pod.start("ship", kubernetes["ship"]["args"], build_environment("ship"))),
            start(host.start("gateway", compose["gateway"]["command"], gateway_environment)),
        ]
        for name in ("worker", "console", "gateway"):
            for probe in [value for key, value in kubernetes[name].items() if key.endswith("Probe")]:
                wait_until(lambda: pod.is_probe_passing(kubernetes[name], probe))  # noqa: B023
            check = [sys.executable, *map(host.localize, compose[name]["healthcheck"]["test"][2:])]
            wait_until(lambda: subprocess.run(check, capture_output=True).returncode == 0)  # noqa: B023

        url, headers = host.localize("http://127.0.0.1:8710"), build_auth_headers(SECRETS["TOKENBOOK_TOKEN"])
        api = start(httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60))
        assert wait_until(lambda: Decimal(api.get("/v1/usage").json()["total"]["billed_cost_usd"])) == Decimal("0.25")

        def count_assigned_partitions():
            [group_future] = admin.describe_consumer_groups([group]).values()
            return [len(member.assignment.topic_partitions) for member in group_future.result().members]

        admin = AdminClient({"bootstrap.servers": host.localize("127.0.0.1:9092")})
        [group] = [listing.group_id for listing in admin.list_consumer_groups().result().valid]
        wait_until(lambda: count_assigned_partitions() == [3, 3])
        send_spans_and_events(api)
        # Totals are transient until each span is matched with its event, so wait for the workers first.
        servers = host.localize("127.0.0.1:9092")
        wait_until(
            lambda: fetch_committed_offsets(servers, DEFAULT_TOPIC, group) == fetch_end_offsets(servers, DEFAULT_TOPIC)
        )
        assert len(fetch_end_offsets(servers, DEFAULT_TOPIC)) == 6
        total = api.get("/v1/usage", params={"provider": "openai"}).json()["total"]
        assert (total["calls"], Decimal(total["billed_cost_usd"])) == (CALL_COUNT, CALL_COUNT * DEFAULT_COST)

        token = api.post("/v1/tokens", json={"name": "acme", "scope": "ingest", "tenant": "acme"}).json()["token"]
        body = {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
        gateway_url = host.localize("http://127.0.0.1:8712/anthropic/v1/messages")
        httpx2.post(gateway_url, json=body, headers={"X-Tokenbook-Token": token}, trust_env=False).raise_for_status()
        filters = {"provider": "anthropic", "tenant": "acme"}
        cost = wait_until(lambda: Decimal(api.get("/v1/usage", params=filters).json()["total"]["billed_cost_usd"]))
        assert cost == provider.ledger[0].cost_usd

        wait_until(lambda: "runaway-tenant" in api.get("/v1/alerts").text)
        doctor = run_tokenbook("doctor", "--wait", 60, env=host.localize_environment(compose["console"]["environment"]))
        assert doctor.exit_code == 0, doctor.stdout + doctor.stderr

        for role in roles:
            role.terminate()
        assert [role.wait(60) for role in roles] == [0] * 5
