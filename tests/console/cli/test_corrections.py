import pytest

from tests.ledger.corrections.helpers import load_labels, start_erasure
from tests.support.ledger import make_usage_event, store_usage_events

RETAG = ("retag", "--where", "tenant=", "--set", "tenant=acme")
ERASE = ("erase", "--tenant", "acme", "--user-id", "user-42")
CONFIRM = ("--yes", "--reason", "Ticket 7")


def test_both_commands_write_only_after_confirmation_and_are_listed(db, cli):
    store_usage_events(db, [make_usage_event(user_id="user-42")])

    preview = cli(*RETAG).stdout.splitlines()
    assert preview[3].split() == ["(none)", "1", "$0.0035", "$0.0035"]
    assert preview[-1].startswith("Nothing was written.")
    assert cli(*RETAG, *CONFIRM).stdout.endswith("Correction 1 changed 1 event.\n")
    assert cli(*ERASE).stdout.startswith("The user has 1 event.")
    assert load_labels(db, "tenant, user_id") == [("acme", "user-42")]

    start_erasure(db, "acme", "user-42")
    assert cli("corrections", "list").stdout.endswith("is unfinished. Run `tokenbook corrections resume`.\n")
    assert cli(*ERASE).stdout.startswith("Finished correction 2, which was interrupted.")

    assert load_labels(db, "tenant, user_id") == [("acme", "")]
    rows = cli("corrections", "list", "--format", "json").parse_json()["rows"]
    assert [(row["kind"], row["where"], row["set"], row["reason"], row["is_finished"]) for row in rows] == [
        ("erase", {"tenant": "acme", "user_id": "erased"}, {}, "Request", True),
        ("retag", {"tenant": ""}, {"tenant": "acme"}, "Ticket 7", True),
    ]


def test_invalid_arguments_are_refused_and_nothing_is_recorded(db, cli):
    for arguments, message in [
        ((*RETAG, "--yes"), "--yes needs --reason"),
        ((*RETAG, "--where", "tenant=globex"), "--where has two values for tenant"),
        ((*RETAG, "--set", "feature"), "--set takes KEY=VALUE"),
        ((*RETAG, "--from", "2099-01"), "never applies to future calls"),
        ((*ERASE[:-1], " ", *CONFIRM), "--user-id is empty"),
    ]:
        result = cli(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert cli(*RETAG, *CONFIRM).stdout == "No stored call would change, so nothing was written.\n"
    assert db.query_value("SELECT count() FROM corrections") == 0


@pytest.mark.parametrize(("user_id", "status"), [("", 422), (" ", 400)])
def test_the_api_refuses_an_empty_id(api, user_id, status):
    body = {"tenant": "acme", "user_id": user_id, "reason": "Request", "revision": 1}
    assert api.post("/v1/corrections/erase", json=body).status_code == status
