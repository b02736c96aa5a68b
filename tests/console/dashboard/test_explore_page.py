import csv
import io
from datetime import UTC, datetime, timedelta

from tests.console.dashboard.html_text import extract_issues, extract_link, extract_list_length, extract_rows
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.dashboard.selection import Selection
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.results import GroupedRow

START = datetime(2026, 3, 1, tzinfo=UTC)


def read_csv(response):
    return list(csv.DictReader(io.StringIO(response.raise_for_status().content.decode("utf-8-sig"))))


def test_hours_start_with_the_newest_and_continue_on_further_pages(api, db):
    times = [START + timedelta(hours=hour) for hour in range(250)]
    store_usage_events(db, [make_usage_event(ts=ts) for ts in times])
    expected_hours = [f"{ts:%FT%TZ}" for ts in reversed(times)]
    first = api.get("/explore?group_by=hour&from=2026-03&to=2026-04").text
    last = api.get(extract_link(first, "groups-last-top")).text
    assert list(map(extract_list_length, (first, last))) == ["1 to 100 of 250 groups", "201 to 250 of 250 groups"]
    assert [row.split()[0] for row in extract_rows(first)] == [*expected_hours[:100], "Total"]
    assert [row.split()[0] for row in extract_rows(last)] == [*expected_hours[200:], "Total"]
    rows = read_csv(api.get("/explore.csv?group_by=hour&from=2026-03&groups.sort=field1&groups.page=2"))
    assert [row["hour"] for row in rows] == expected_hours[::-1]


def test_a_comparison_sorts_by_change_and_marks_an_uncertain_change(api, db):
    def build_event(tenant, day, millions, model="gpt-4o"):
        tokens = {"billed_input_tokens": millions * 10**6, "billed_output_tokens": 0}
        return make_usage_event(tenant=tenant, ts=START + timedelta(days=day), model=model, **tokens)

    events = [build_event(tenant, 0, 2) for tenant in ("grows", "ends", "unpriced")]
    store_usage_events(db, [*events, build_event("grows", 1, 6), build_event("unpriced", 1, 4, "unlisted-model")])
    params = "from=2026-03-02&to=2026-03-03&compare=previous&groups.sort=-change"
    rows = extract_rows(api.get(f"/explore?{params}").raise_for_status().text)
    assert rows[0].startswith("grows $15.00 $5.00 +$10.00 +200.0%")
    assert rows[1].startswith("ends $0.00 $5.00 -$5.00")
    assert rows[2].startswith("unpriced unknown $5.00 unknown")

    rows = read_csv(api.get("/explore.csv?from=2026-03-01&to=2026-03-03&compare=1w&tenant=grows"))
    assert [(row["change_usd"], row["change_certainty"]) for row in rows] == [("20", "unknown")]  # no history


def test_an_invalid_group_or_comparison_is_shown_beside_its_control(api):
    page = api.get("/explore?group_by=Day,tenent&compare=1d").raise_for_status().text
    assert extract_issues(page) == [
        "group_by=Day Corrected to group_by=day .",
        "group_by=tenent was not applied. 'tenent' is not a field, and no event has it as a tag. Did you mean tenant?",
        "compare=1d was not applied. A comparison cannot be grouped by time.",
    ]


def test_the_drill_path_passes_through_the_prompt_version():
    selection = Selection(UsageQuery(filters={"tenant": ["a "], "feature": ["f"]}), {}, START)
    row = GroupedRow(step="s", prompt_version="v2")
    expected_params = "tenant=a+&feature=f&step=s"
    assert selection.build_drill_down_url(row, ["step"]) == f"/explore?{expected_params}&group_by=prompt_version"
    url = selection.select_group(row, ["step"]).build_drill_down_url(row, ["prompt_version"])
    assert url == f"/calls?{expected_params}&prompt_version=v2"
