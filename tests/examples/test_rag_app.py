"""Runs the example app with the real SDKs and the tap, and checks its events in the ledger."""

import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.kafka import read_topic
from tests.support.ledger import store_raw_records
from tokenbook_schemas.segments import SEGMENTS

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_the_advice_predicts_the_saving_from_reordering(db, cli, builtin_broker, topic, tmp_path, provider):
    settings = {"KAFKA": builtin_broker.servers, "TOPIC": topic, "JOURNAL": str(tmp_path / "journal")}
    command = [sys.executable, EXAMPLES / "rag_app.py", "--provider", provider, "--conversations", "6", "--seed", "1"]
    env = os.environ | {f"TOKENBOOK_{name}": value for name, value in settings.items()}
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    before, after = map(Decimal, re.findall(r"\$([\d.]+)", process.stdout))
    store_raw_records(db, [record.value() for record in read_topic(builtin_broker.servers, topic)])

    assert cli("rag", "settings", EXAMPLES / "rag.toml").exit_code == 0
    report = cli("rag", "--format", "json").parse_json()
    (reorder,) = [entry for entry in report["advice"] if entry["kind"] == "reorder"]
    assert Decimal(reorder["estimated_saving_usd"]) == pytest.approx(before - after, rel=Decimal("0.1"))
    assert {entry["where"]["prompt_version"] for entry in report["advice"]} == {"chunks-first"}

    (answers,) = report["answers"]["workflows"]
    assert answers["answers"] == answers["judged_answers"] == report["segments"]["total"]["sampled_calls"]
    assert (answers["covers"], answers["missing_steps"]) == (["compute", "model", "vector_search"], [])
    assert [row["index_version"] for row in report["answers"]["indexing"]] == ["articles-1"]
    segment_sum = " + ".join(f"estimated_{name}_tokens" for name in SEGMENTS)
    assert (
        db.query_value(f"SELECT countIf({segment_sum} = billed_input_tokens) FROM usage_events") == answers["answers"]
    )
