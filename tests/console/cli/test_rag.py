import csv
import json
from datetime import timedelta

import pytest

from tests.docs import read_code_blocks
from tests.ledger.rag.traffic import TrafficSimulator
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.rag import settings
from tokenbook_schemas.rag_settings import RagSettings


def make_sampled_event(chunk, question, weight=1, counted=None, **fields):
    profile = json.dumps({"weight": weight, "counted": counted})
    segments = {"estimated_chunk_tokens": chunk, "estimated_question_tokens": question, "prompt_profile": profile}
    return make_usage_event(billed_input_tokens=chunk + question, **segments, **fields)


def test_shares_are_weighted_and_grouped_by_day(db, cli):
    first = make_sampled_event(900, 100, weight=3)
    unsplit = make_usage_event(event_id=first.event_id)
    next_day = make_sampled_event(0, 1000, ts=DEFAULT_TIMESTAMP + timedelta(days=1))
    store_usage_events(db, [next_day, first, first, make_sampled_event(100, 900), unsplit, make_usage_event()])
    report = cli("rag", "segments", "--format", "json").parse_json()
    rows = [(row["day"], row["sampled_calls"], row["estimated_chunk_share"]) for row in report["rows"]]
    assert rows == [("2026-03-10", 2, 0.7), ("2026-03-11", 1, 0)]
    assert (report["total"]["estimated_calls"], report["total"]["estimated_chunk_tokens_per_call"]) == (5, 560)


def test_the_default_command_shows_all_three_reports_and_escapes_labels(db, cli):
    simulator = TrafficSimulator(feature="=cmd\x1b[2J", trace_id="a", workflow="chat")
    store_usage_events(db, simulator.simulate_conversations(chunks_first=True).events)
    stdout = cli("rag", "--from", "2026-03").stdout
    assert all(text in stdout for text in ("Input tokens by segment", "Cost per answer", "per month", "Reorder"))
    assert "\x1b" not in stdout
    (row,) = csv.DictReader(cli("rag", "segments", "--by", "feature", "--format", "csv").stdout.splitlines())
    assert row["feature"].startswith("'=cmd")
    for report, name, value in [("answers", "answers", "1"), ("advice", "kind", "reorder")]:
        assert next(csv.DictReader(cli("rag", report, "--format", "csv").stdout.splitlines()))[name] == value


def test_csv_columns_start_with_the_dimensions(db, cli):
    store_usage_events(db, [make_sampled_event(900, 100, trace_id="a", tags={"k": "4"})])
    segments = cli("rag", "segments", "--by", "model,day", "--format", "csv").stdout
    assert segments.startswith("model,day,sampled_calls,estimated_calls,estimated_input_tokens_per_call,")
    assert cli("rag", "answers", "--by", "k", "--format", "csv").stdout.splitlines()[0] == (
        "by,workflow,k,answers,cost_per_answer_usd,judged_answers,correct_answers,correct_share,"
        "cost_per_correct_answer_usd,lines,calls,billed_input_tokens,unpriced_calls,missing_usage_calls,"
        "partial_usage_calls,approximate_calls,first_ts,last_ts,billed_cost_usd,covers,cost_is_partial,"
        "cost_is_approximate,partial_reasons,model_calls_only,incomplete_answers,missing_steps"
    )


def test_an_empty_ledger_prints_hints(cli):
    result = cli("rag")
    assert result.exit_code == 0
    assert "No prompt was sampled" in result.stdout
    assert "No answers" in result.stdout
    assert "too few calls were sampled" in result.stdout


def test_the_default_period_is_the_ledgers_last_30_days_and_is_reported(db, cli):
    store_usage_events(
        db, [make_usage_event(trace_id=str(days), ts=DEFAULT_TIMESTAMP - timedelta(days=days)) for days in (0, 30, 31)]
    )

    def run_answers(*options):
        report = cli("rag", "answers", *options, "--format", "json").parse_json()
        return report["workflows"][0]["answers"], report["default_from"]

    assert run_answers() == (2, "2026-02-08T00:00:00Z")
    assert run_answers("--from", "2026-01") == (3, None)
    assert run_answers("--to", "2026-03-01") == run_answers("--where", "month=2026-02") == (2, None)
    assert "from 2026-02-08" in cli("rag").stdout
    assert "from 2026-02-08" in cli("rag", "answers", "--format", "csv").stderr


def test_the_overview_omits_a_breakdown_with_one_value(db, cli):
    store_usage_events(db, [make_usage_event(trace_id=k, tags={"k": k, "rerank_depth": "9"}) for k in ("4", "8")])
    outputs = (cli("rag").stdout, cli("rag", "answers").stdout)
    assert [("  k  " in stdout, "rerank_depth" in stdout) for stdout in outputs] == [(True, False), (True, True)]


def test_calibration_distinguishes_steady_from_unsteady_errors(db, cli):
    steady = [make_sampled_event(0, 1000, counted=800) for _ in range(10)]
    unsteady = [make_sampled_event(0, 900, counted=450 + 90 * n, model="gpt-4o-mini") for n in range(11)]
    store_usage_events(db, [*steady, *unsteady, make_sampled_event(0, 5000, counted=None)])
    rows = cli("rag", "calibrate", "--format", "json").parse_json()["rows"]
    assert [(row["error"], row["spread"], row["verdict"]) for row in rows] == [
        (-0.2, 0, "steady"),
        (0, 0.5, "unsteady"),
    ]
    assert "-20.0%" in cli("rag", "calibrate").stdout


def test_the_documented_settings_apply(cli, tmp_path):
    (tmp_path / "rag.toml").write_text(read_code_blocks("rag.md", "Settings", "toml")[0])
    result = cli("rag", "settings", tmp_path / "rag.toml")
    assert result.stdout == "Applied. Workflows: support-answer. Cache rules: 1.\n"


def test_printed_settings_can_be_applied_again(db, cli, tmp_path):
    file = tmp_path / "rag.toml"
    file.write_bytes(b'\xef\xbb\xbf[workflows.chat]\r\nsteps = ["search"]\r\n')
    assert "chat" in cli("rag", "settings", file).stdout
    file.write_text(cli("rag", "settings").stdout)
    assert cli("rag", "settings", file).exit_code == 0
    assert settings.load_settings(db) == RagSettings(workflows={"chat": {"steps": ["search"]}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[[cache]]\nminimum = 5", "cache.1.minimum: unknown key. Did you mean minimum_tokens?"),
        (b"[workflow.chat]", "Did you mean workflows?"),
        (b"[workflows.chat]\nstep = []", "workflows.chat.step: unknown key. Did you mean steps?"),
        (b"[[cache]]\nlifetime_minutes = 0", "greater than 0"),
        (b"[workflows.chat]\nsteps = [search]", "line 2"),
        ("[workflows]".encode("utf-16"), "not UTF-8"),
        (b"#" * 300_000, "more than 262,144 characters"),
        (b"\n", "are empty"),
    ],
    ids=["key", "table", "workflow key", "value", "syntax", "encoding", "size", "empty"],
)
def test_invalid_settings_are_rejected_with_the_cause(db, cli, tmp_path, content, message):
    (tmp_path / "rag.toml").write_bytes(content)
    result = cli("rag", "settings", tmp_path / "rag.toml")
    assert (result.exit_code, settings.load_settings_text(db)) == (2, "")
    assert message in result.stderr
