from tests.support.ledger import make_usage_event, store_usage_events


def test_an_empty_page_shows_the_next_step(api):
    expected_hints = {
        "/": "tokenbook.init(",
        "/explore": "tokenbook doctor",
        "/calls": "tokenbook doctor",
        "/runs": "tokenbook.tags(trace_id",
        "/rag": "tokenbook.tags(trace_id",
        "/reconciliation": "Upload it above",
        "/alerts": "--rules FILE",
        "/rates": "tokenbook rates apply",
        "/pipeline": "tokenbook worker",
    }
    for path, expected_text in expected_hints.items():
        assert expected_text in api.get(path).raise_for_status().text, path


def test_an_invalid_url_renders_an_error_page_with_the_cause(api):
    for url, status, expected_text in [
        ("/explore.csv?from=<b>", 400, "<code>from</code> is not a time"),
        ("/explore.csv?group_by=<b>", 400, "&lt;b&gt;&#39; is not a field"),
        ("/rates/revisions/x", 422, "revision: "),
        ("/trace?id=nothing", 404, "No event has the trace id"),
        ("/months/2026-01/statement.csv", 404, "2026-01 is not closed"),
    ]:
        response = api.get(url)
        assert (response.status_code, response.headers["content-type"]) == (status, "text/html; charset=utf-8")
        assert expected_text in response.text


def test_the_csv_can_be_grouped_by_a_tag_named_like_a_mapping_method(api, db):
    store_usage_events(db, [make_usage_event(tags={"keys": "shared"})])
    response = api.get("/explore.csv?group_by=keys&from=2026-03").raise_for_status()
    assert response.text.splitlines()[1].startswith("shared,1,")
