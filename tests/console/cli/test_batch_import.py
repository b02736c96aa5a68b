import json

from tests.support.kafka import read_topic
from tests.support.ledger import DEFAULT_COST, query_ledger_totals, store_raw_records


def build_result_line(number):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    body = {
        "object": "chat.completion",
        "model": "gpt-4o",
        "usage": usage,
        "choices": [{"message": {"content": "canary"}}],
    }
    return json.dumps(
        {"id": f"batch_req_{number}", "custom_id": str(number), "response": {"status_code": 200, "body": body}}
    )


def test_a_result_file_is_charged_once_at_the_batch_rate(cli, db, builtin_broker, topic, tmp_path):
    file = tmp_path / "results.jsonl"
    file.write_text(f"{build_result_line(1)}\r\n\r\n{build_result_line(2)}\r\n", "utf-8-sig")
    for date in ("2026-12-10", "2026-12-11"):
        assert cli("import-batch", file, "--tag", "tenant=acme", "--at", date).exit_code == 0
        records = [message.value() for message in read_topic(builtin_broker.servers, topic)]
        store_raw_records(db, records)
        assert query_ledger_totals(db) == (2, DEFAULT_COST)
    assert db.query_rows("SELECT DISTINCT tenant, toString(toDate(ts)) AS day FROM usage_events") == [
        {"tenant": "acme", "day": "2026-12-10"}
    ]
    assert b"canary" not in b"".join(records)


def test_an_invalid_line_is_reported_and_nothing_is_published(cli, builtin_broker, topic, tmp_path):
    file = tmp_path / "results.jsonl"
    file.write_text(f"{build_result_line(1)}\nnot json\n")
    result = cli("import-batch", file)
    assert (result.exit_code, read_topic(builtin_broker.servers, topic)) == (2, [])
    assert "line 2" in result.stderr
