"""Writes the fixture and its expected responses with the release of commit c6683ea.

    python -m tests.upgrade.write_fixture OLD_CHECKOUT/.venv/bin/tokenbook

The executable must be in a Python 3.11 virtual environment with that commit's `constraints.txt`. It needs Java and
Maven. Do not run it to make a failing test pass: the fixture represents data that users already have.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import wait_until
from tests.upgrade import inputs
from tests.upgrade.archive import write_archive, write_expected
from tests.upgrade.release import (
    ADMIN_TOKEN,
    KAFKA_ADDRESS,
    KAFKA_PORT,
    TIMEOUT_SECONDS,
    Release,
    get_json,
    lock_kafka_port,
    wait_until_stored,
)
from tests.upgrade.responses import collect_responses_around_shipping

UNSEALED_COUNT_QUERY = """
SELECT (SELECT count() FROM hour_counters WHERE hour NOT IN (SELECT hour FROM hourly_seals))
     + (SELECT count() FROM hour_counters WHERE hour NOT IN (SELECT hour FROM metrics_seals))
     + (SELECT count() FROM day_counters WHERE day NOT IN (SELECT day FROM daily_seals)) AS unsealed_count
"""


def write_input_files(directory):
    """`up` reuses the admin token and the broker's port that it finds in the data directory."""
    addresses = {"url": "", "kafka": KAFKA_ADDRESS, "topic": "tokenbook.usage", "own_kafka_port": KAFKA_PORT}
    (directory / "data").mkdir()
    (directory / "data/stack.json").write_text(json.dumps(addresses))
    (directory / "data/token").write_text(ADMIN_TOKEN)
    (directory / "rates.toml").write_text(inputs.RATE_CARD)
    (directory / "rules.toml").write_text(inputs.RULES)
    (directory / "bill.csv").write_text(inputs.BILL)


def populate_ledger(release, api):
    """Return the secrets of the tokens that it creates, by name."""
    wait_until_stored(api)
    body = "\n".join(map(json.dumps, [*inputs.STORED_EVENTS, inputs.INVALID_RECORD]))
    api.post("/v1/events?invalid=dead_letter", content=body).raise_for_status()
    wait_until_stored(api)
    for command in (
        "rates apply rates.toml --reason contract",
        "rates reprice --from 2026-03-03 --to 2026-04 --yes --reason backdated",
        "reconcile bill.csv --tolerance 100",
        "close 2026-03 --invoice anthropic=4.20 --tax anthropic=0.35",
    ):
        release.run_command(*command.split(), "--data", "data")
    secrets = {}
    for name in ("acme-reader", "revoked-reader"):
        response = api.post("/v1/tokens", json={"name": name, "scope": "read", "tenant": "acme"})
        secrets[name] = response.raise_for_status().json()["token"]
    api.delete("/v1/tokens/revoked-reader").raise_for_status()
    wait_until(lambda: get_json(api, "/v1/alerts")["active"])
    wait_until(lambda: release.run_query(UNSEALED_COUNT_QUERY) == [{"unsealed_count": 0}], TIMEOUT_SECONDS)
    return secrets


def run_old_producer(release, destination, events):
    script = Path(__file__).with_name("old_producer.py")
    command = [release.executable.with_name("python"), "-P", script, destination, str(KAFKA_PORT)]
    subprocess.run(command, cwd=release.directory, input=json.dumps(events), text=True, check=True)


def write_fixture(release):
    write_input_files(release.directory)
    with release.start_stack("--rules", "rules.toml") as api:
        expected = {"dummy_tokens": populate_ledger(release, api)}
    run_old_producer(release, "kafka", inputs.UNREAD_EVENTS)
    run_old_producer(release, "journal", inputs.JOURNAL_EVENTS)
    write_archive(release.directory)

    # Run the test's steps on the old release. Its responses are the expected ones.
    with release.start_stack() as api:
        expected |= collect_responses_around_shipping(release, api)
    write_expected(expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("executable", type=Path, help="the `tokenbook` executable of commit c6683ea")
    executable = parser.parse_args().executable.absolute()
    os.environ["LOGNAME"] = "operator"  # the audit trail records the login name
    with lock_kafka_port(), tempfile.TemporaryDirectory() as directory:
        write_fixture(Release(executable, Path(directory)))


if __name__ == "__main__":
    main()
