"""This release on the data directory and journal that commit c6683ea wrote. See `write_fixture`."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.prerequisites import require_programs
from tests.upgrade import inputs
from tests.upgrade.archive import extract_archive, read_expected
from tests.upgrade.comparison import find_differences
from tests.upgrade.release import Release, get_json, lock_kafka_port, wait_until_stored
from tests.upgrade.responses import (
    ALL_USAGE_PATH,
    MARCH_USAGE_PATH,
    collect_responses,
    collect_responses_around_shipping,
)

EXPECTED = read_expected()
EVENTS_BY_STAGE = {
    "before_shipping": [*inputs.STORED_EVENTS, *inputs.UNREAD_EVENTS],
    "after_shipping": [*inputs.STORED_EVENTS, *inputs.UNREAD_EVENTS, *inputs.JOURNAL_EVENTS],
}
# The old card prices this call at $5. The supplement adds 10% for the region.
US_ONLY_EVENT = inputs.make_call(301, "2026-04-03") | {
    "model": "claude-opus-4-6",
    "region": "us",
    "status": "ok",
    "billed_output_tokens": 200_000,
}
STAGES = pytest.mark.parametrize(
    ("stage", "expected_stage"),
    [("before_shipping", "before_shipping"), ("after_shipping", "after_shipping"), ("after_restart", "after_shipping")],
)


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """The responses of this release, started twice on the fixture without a rules file or a token variable."""
    require_programs("java", "mvn")
    release = Release(Path(sys.executable).with_name("tokenbook"), tmp_path_factory.mktemp("upgrade"))
    extract_archive(release.directory)
    with lock_kafka_port():
        with release.start_stack() as api:
            results = collect_responses_around_shipping(release, api)
            results["impact"] = get_json(api, "/v1/rates/impact")
        with release.start_stack() as api:
            results["after_restart"] = collect_responses(release, api)
            results["feed"] = get_json(api, "/v1/events?cursor=start")
            results["token_responses"] = {
                name: api.get(ALL_USAGE_PATH, headers={"Authorization": f"Bearer {secret}"})
                for name, secret in EXPECTED["dummy_tokens"].items()
            }
            api.post("/v1/events", json=US_ONLY_EVENT).raise_for_status()
            wait_until_stored(api)
            results["doctor_output"] = release.run_process("doctor", "--data", "data", "--format", "json").stdout
            results["rates_page"] = api.get("/rates").text
            results["verify_result"] = release.run_process("verify", "--data", "data")
    return results


@STAGES
def test_responses_equal_those_of_the_old_release(upgraded, stage, expected_stage):
    assert find_differences(EXPECTED[expected_stage], upgraded[stage]) == {}


@STAGES
def test_stored_unread_and_journaled_events_count_exactly_once(upgraded, stage, expected_stage):
    event_ids = sorted({event["event_id"] for event in EVENTS_BY_STAGE[expected_stage]})
    assert sorted(row["event_id"] for row in upgraded[stage]["/v1/events"]["events"]) == event_ids
    assert upgraded[stage][ALL_USAGE_PATH]["total"]["calls"] == len(event_ids)


def test_the_feed_has_the_events_that_the_old_release_stored(upgraded):
    def list_costs(page):
        return sorted((row["event_id"], row["tenant"], row["billed_cost_usd"]) for row in page["events"])

    assert list_costs(upgraded["feed"]) == list_costs(upgraded["after_restart"]["/v1/events"])


@STAGES
def test_totals_are_partial_only_for_the_old_reasons(upgraded, stage, expected_stage):
    march_total = upgraded[stage][MARCH_USAGE_PATH]["total"]
    assert (march_total["cost_is_partial"], march_total["partial_reasons"]) == (False, [])
    reasons = upgraded[stage][ALL_USAGE_PATH]["total"]["partial_reasons"]
    assert len(reasons) == len(EXPECTED[expected_stage][ALL_USAGE_PATH]["total"]["partial_reasons"]), reasons


def test_tokens_keep_their_tenant_and_their_revocation(upgraded):
    responses = upgraded["token_responses"]
    assert {row["tenant"] for row in responses["acme-reader"].raise_for_status().json()["rows"]} == {"acme"}
    assert responses["revoked-reader"].status_code == 401


def test_rollups_agree_with_the_events(upgraded):
    result = upgraded["verify_result"]
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_new_card_changes_no_price_of_an_ordinary_call(upgraded):
    impact, events = upgraded["impact"], upgraded["after_shipping"]["/v1/events"]["events"]
    assert (impact["is_current"], impact["compared_events"], impact["changed_events"]) == (False, len(events), 0)
    assert "`tokenbook rates apply " in impact["notes"][-1]


def test_doctor_and_the_rates_page_report_the_dollars_that_the_new_card_would_change(upgraded):
    findings = {finding["check"]: finding for finding in json.loads(upgraded["doctor_output"])["findings"]}
    assert findings["list prices"]["result"] == "warning"
    for text in (findings["list prices"]["detail"], upgraded["rates_page"]):
        assert "1 stored call: $0.50 more, $0.00 less" in text
        assert "tokenbook rates reprice --from 2026-04-03" in text
