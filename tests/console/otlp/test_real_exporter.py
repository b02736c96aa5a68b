import os
import socket
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from tests.docs import read_code_blocks
from tests.support.ledger import query_ledger_totals
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.local.ports import LOOPBACK
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import serve_in_background

APP = Path(__file__).with_name("instrumented_app.py")
TOKEN_CLASSES = ("input", "cache_read", "output", "reasoning")


@pytest.mark.parametrize("mode", ["untapped", "tapped"])
@pytest.mark.slow
def test_totals_equal_the_providers_ledger(mode, db, services, api, drain_topic, builtin_broker, topic, tmp_path):
    listener = socket.create_server((LOOPBACK, 0))
    token = services.tokens.create_token("otel", "ingest", None, "test")
    [documented_settings] = read_code_blocks("opentelemetry.md", "Set-up", "sh")
    url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
    lines = Template(documented_settings).substitute(TOKENBOOK_URL=url, TOKENBOOK_TOKEN=token).splitlines()
    settings = dict(line.split("=", 1) for line in lines) | {
        "OTEL_EXPORTER_OTLP_TIMEOUT": "60",
        "OTEL_RESOURCE_ATTRIBUTES": "service.name=support-api,tokenbook.provider=openai,tokenbook.tenant=acme",
        "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY",
        "TOKENBOOK_KAFKA": builtin_broker.servers,
        "TOKENBOOK_TOPIC": topic,
        "TOKENBOOK_JOURNAL": str(tmp_path),
    }
    with FakeProvider() as provider, serve_in_background(create_app(services), listener):
        subprocess.run([sys.executable, APP, provider.url, mode], env=os.environ | settings, check=True, timeout=200)
        ledger = provider.ledger
    records = drain_topic()

    assert len(ledger) == 16
    assert query_ledger_totals(db) == (len(ledger), sum(entry.reported_cost_usd for entry in ledger))
    total = api.get("/v1/usage", params={"since": "1d"}).json()["total"]
    for name in TOKEN_CLASSES:
        billed = sum(getattr(entry.tokens, name) for entry in ledger if entry.usage_sent)
        assert total[f"billed_{name}_tokens"] == billed > 0
    rows = db.query_rows("SELECT status, from_span != '' AS is_span, tenant FROM usage_events ORDER BY ts")
    assert [row["status"] for row in rows] == [entry.status for entry in ledger]
    assert {(row["is_span"], row["tenant"]) for row in rows} == {(mode == "untapped", "acme")}
    assert not any(b"swordfish" in record for record in records)
