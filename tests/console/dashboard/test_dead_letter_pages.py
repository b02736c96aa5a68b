import re

from tests.console.dashboard.html_text import extract_field_errors, extract_hidden_values, extract_text
from tests.support.kafka import read_topic
from tests.support.ledger import make_usage_event, store_raw_records

BULK_PATH = "/pipeline/dead-letters"


def list_letter_paths(api, query=""):
    return re.findall(rf'href="({BULK_PATH}/\w+)"', api.get(f"/pipeline?{query}").text)


def test_a_discard_covers_the_previewed_matches_of_a_search_and_is_audited(api, db):
    invalid = make_usage_event(tenant="acme").model_dump_json().replace('"ok"', '"fine"').encode()
    store_raw_records(db, [invalid] * 11 + [b"not json"])
    first_page, second_page = (list_letter_paths(api, f"letters.page={number}") for number in (1, 2))
    assert (len(first_page), len({*first_page, *second_page})) == (10, 12)

    url = f"{BULK_PATH}?action=discard&search=STATUS"
    preview = api.get(url).text
    assert "Discard 11 dead letters" in preview
    store_raw_records(db, [invalid], 12)
    form = extract_hidden_values(preview)
    assert "reason" in extract_field_errors(api.post(url, data=form).text)
    assert api.post(url, data=form | {"reason": "A test run"}).json()["message"] == "Discarded 11 dead letters."
    assert db.query_value("SELECT arraySort(groupArray(offset)) FROM dead_letters") == [11, 12]
    audit_text = extract_text(api.get("/audit?kind=dead_letters").text)
    assert re.search(r"admin Dead letters discarded 11 records: .* A test run", audit_text)


def test_a_record_is_replayed_only_once_it_is_corrected(api, db, builtin_broker, topic):
    record = make_usage_event().model_dump_json(exclude_none=True)
    invalid = record.replace('"ok"', '"</textarea>"').replace(",", ",\n", 1)
    store_raw_records(db, [invalid.encode()])
    path = f"{BULK_PATH}/{db.query_value('SELECT id FROM dead_letters')}"
    assert api.get(path).text.count("</textarea>") == 1

    def replay(text):
        return api.post(path, data={"record": text, "step": "replay", "reason": "Wrong status"})

    assert "The record is still invalid" in replay(invalid.replace("\n", "\r\n")).text
    response = replay(record.replace('"ok"', '"my-edit"'))
    assert "also invalid: status" in response.text
    assert "my-edit" in response.text
    assert replay(record).json()["message"] == "Replayed the corrected record."
    assert replay(record).status_code == 404
    assert [message.value() for message in read_topic(builtin_broker.servers, topic)] == [record.encode()]
    assert "Dead letters replayed 1 record" in extract_text(api.get("/audit?kind=dead_letters").text)


def test_replay_all_publishes_the_valid_records_and_counts_the_others(api, db):
    payloads = {"valid": make_usage_event().model_dump_json(), "invalid": "{" * 100_001}
    db.insert_rows("dead_letter_records", [{"id": name, "payload": text} for name, text in payloads.items()])
    form = extract_hidden_values(api.get(BULK_PATH).text) | {"reason": "Upgraded"}
    assert api.post(BULK_PATH, data=form).json()["message"].startswith("Replayed 1 dead letter. Still invalid: 1 ")
    assert "too large to edit" in api.get(f"{BULK_PATH}/invalid").text
    assert api.post(f"{BULK_PATH}/invalid", data={"step": "discard", "reason": "Garbage"}).json()["location"]
    assert "No dead letter is open" in api.get(BULK_PATH).text
