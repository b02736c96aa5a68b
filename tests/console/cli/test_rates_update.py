import gzip
import hashlib
import json
import sys
import threading
from decimal import Decimal
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO

import pytest

from tests.ledger.rates.pricing_helpers import assert_priced_by_the_timeline, build_discount_toml, query_total_cost
from tests.ledger.rates.published_prices import (
    build_newer_providers,
    build_published_providers,
    get_model,
    install_release,
)
from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.cli import price_source
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing.timeline import load_timeline

CONFIRMED = ("--yes", "--reason", "January")


@pytest.fixture(autouse=True)
def _install_few_providers(monkeypatch):
    install_release(monkeypatch)


@pytest.fixture
def price_file(tmp_path):
    path = tmp_path / "data.json"
    path.write_text(json.dumps(build_newer_providers()))
    return path


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serves `tmp_path`."""

    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def get_input_rate(cli, model, provider="openai"):
    rates = cli("rates", "show", "--provider", provider, "--model", model, "--format", "json").parse_json()["rates"]
    return next((rate["usd"] for rate in rates if rate["unit"] == "input_tokens"), None)


def test_an_update_from_a_url_is_previewed_confirmed_and_audited(cli, api, db, price_file, server_url, monkeypatch):
    store_usage_events(db, [make_usage_event(), make_usage_event(model="gpt-99"), make_usage_event(model="gpt-100")])
    api.post("/v1/rates/apply", json={"text": build_discount_toml(50), "reason": "x"}).raise_for_status()
    url = f"{server_url.replace('//', '//user:secret@')}/data.json?key=secret"

    preview = cli("rates", "update", url).stdout
    assert "List prices: 1 changed, 1 added\n~ openai gpt-4o\n" in preview
    assert "    input_mtok: 2.5 -> 5\n" in preview
    assert "+ openai gpt-99\n    input_mtok 10, output_mtok 10\n" in preview
    assert "Nothing was written" in preview
    assert load_timeline(db).revision == 2

    monkeypatch.setattr(sys, "stdin", StringIO("y\nJanuary\ny\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert "can price 1 unpriced call, adding $0.0055." in cli("rates", "update", url).stdout
    timeline, digest = load_timeline(db), hashlib.sha256(price_file.read_bytes()).hexdigest()
    assert [(entry.kind, entry.reason) for entry in timeline.entries[2:]] == [
        ("apply", f"January (list prices from {server_url}/data.json, sha256 {digest})"),
        ("fill", "January"),
    ]
    assert timeline.current.text == build_discount_toml(50)
    assert query_total_cost(db) == Decimal("0.0035") + Decimal("0.0055")
    assert_priced_by_the_timeline(db)


def test_yes_reprices_only_if_asked_and_an_unchanged_list_writes_nothing(cli, db, price_file):
    store_usage_events(db, [make_usage_event(model="gpt-99")])
    assert cli("rates", "update", price_file, "--yes").exit_code == 2
    assert "run `tokenbook rates reprice --unpriced`" in cli("rates", "update", price_file, *CONFIRMED).stdout
    assert query_total_cost(db) == 0

    v3_text = json.dumps({"units": {}, "providers": build_newer_providers()}, indent=1)
    price_file.write_bytes(gzip.compress(v3_text.encode("utf-8-sig")))
    result = cli("rates", "update", price_file, *CONFIRMED, "--reprice-unpriced", "--format", "json")
    assert "up to date" in result.stderr
    assert (result.parse_json()["revision"], result.parse_json()["repricing"]["revision"]) == (None, 3)
    assert query_total_cost(db) == Decimal("0.011")


def test_later_cards_keep_the_update_until_a_newer_list_is_installed(cli, db, price_file, tmp_path, monkeypatch):
    store_usage_events(db, [make_usage_event(model="gpt-99")])
    cli("rates", "update", price_file, *CONFIRMED)
    (card := tmp_path / "card.toml").write_text(build_discount_toml(50))
    assert cli("rates", "diff", "--format", "json").parse_json()["differences"] == []
    assert {row["section"] for row in cli("rates", "diff", card, "--format", "json").parse_json()["differences"]} == {
        "discount"
    }
    assert (
        cli("rates", "what-if", "--card", card, "--format", "json").parse_json()["total"]["cost_after_usd"] == "0.0055"
    )

    # A later release, whose list is still older than the update, brings only its supplement.
    install_release(monkeypatch, "genai-prices 1.1", adjustments=[{"provider": "openai", "factor": 2}])
    cli("rates", "apply", card, "--reason", "upgrade")
    assert get_input_rate(cli, "gpt-99") == "20"

    install_release(monkeypatch, "genai-prices 1.2", model_ids=("first", "second"))
    cli("rates", "apply", "--reason", "upgrade")
    assert (get_input_rate(cli, "second", "acme"), get_input_rate(cli, "gpt-4o")) == ("1", "2.5")


def test_an_older_or_slim_list_and_an_invalidated_card_are_refused(cli, api, db, price_file):
    published = build_published_providers()
    published[0]["models"].remove(get_model(published, "claude-2"))
    price_file.write_text(json.dumps(published))
    result = cli("rates", "update", price_file, *CONFIRMED)
    assert (result.exit_code, "older or incomplete" in result.stderr, "anthropic claude-2" in result.stderr) == (
        2,
        True,
        True,
    )

    alias = '[[alias]]\nprovider = "anthropic"\nmodel = "legacy"\nto = "claude-2"'
    api.post("/v1/rates/apply", json={"text": alias, "reason": "x"}).raise_for_status()
    error = cli("rates", "update", price_file, *CONFIRMED, "--allow-older").stderr
    assert "the current card:1: [[alias]] 1, to: anthropic lists no model claude-2" in error

    slim = [provider | {"models": [model | {"name": None} for model in provider["models"]]} for provider in published]
    assert "slim data" in api.post("/v1/rates/update/preview", json={"document": json.dumps(slim)}).json()["detail"]
    assert load_timeline(db).revision == 2

    api.post("/v1/rates/apply", json={"text": 'name = "Empty"', "reason": "x"}).raise_for_status()
    assert "removes prices of 1 model" in cli("rates", "update", price_file, *CONFIRMED, "--allow-older").stdout
    assert "already the current card" in cli("rates", "apply", "--reason", "x").stdout


def test_unknown_fields_are_named_and_their_flag_outlasts_a_later_card(cli, price_file, monkeypatch):
    published = build_published_providers()
    get_model(published, "gpt-4o")["price_variants"][0]["constraint"] = {"weekdays": [1]}
    get_model(published, "claude-2")["family"] = "claude"
    price_file.write_text(json.dumps(published))
    output = cli("rates", "update", price_file, *CONFIRMED).stdout
    assert "are ignored: family." in output
    assert "`price_variants.constraint.weekdays`, which may change a price, so it flags the calls of 1 model" in output
    assert "up to date" in cli("rates", "update", price_file, *CONFIRMED).stdout

    install_release(monkeypatch, adjustments=[{"provider": "deepseek", "factor": 2}])
    assert "Applied as revision 3" in cli("rates", "apply", "--reason", "upgrade").stdout
    assert "list:unconfirmed_rate" in cli("rates", "show", "--provider", "openai", "--model", "gpt-4o").stdout


def test_the_routes_need_admin_and_a_current_preview_and_name_a_new_condition(api, services, db):
    published = build_newer_providers()
    get_model(published, "gpt-4o")["price_variants"].append({"when": {"zone": "eu"}, "prices": {"input_mtok": 9}})
    body, reader = {"document": json.dumps(published)}, services.tokens.create_token("reader", "read", None, "test")
    for path in ("/v1/rates/update/preview", "/v1/rates/update"):
        assert api.post(path, json=body, headers=build_auth_headers(reader)).status_code == 403
    preview = api.post("/v1/rates/update/preview", json=body).json()
    assert any("`zone`" in warning for warning in preview["warnings"])

    api.post("/v1/rates/apply", json={"text": build_discount_toml(50), "reason": "x"}).raise_for_status()
    response = api.post("/v1/rates/update", json=body | preview["confirm"] | {"reason": "x"})
    assert "changed after the preview" in response.json()["detail"]
    assert load_timeline(db).revision == 2


def test_the_default_source_is_the_url_of_genai_prices(price_file, server_url, monkeypatch):
    monkeypatch.setitem(vars(price_source), "DEFAULT_UPDATE_URL", f"{server_url}/data.json")
    assert price_source.read_price_source(None).text == price_file.read_text()


@pytest.mark.parametrize("is_url", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "status 404|No such file"),
        (b" " * 1001, "is larger than"),
        (gzip.compress(b" " * 1001), "is larger than"),
        (gzip.compress(b"[]")[:-4], "truncated"),
        ("[]".encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "oversized", "oversized_gzip", "truncated_gzip", "utf16"],
)
def test_an_unreadable_source_names_the_cause(tmp_path, server_url, monkeypatch, is_url, content, cause):
    monkeypatch.setattr(price_source, "MAX_PRICE_FILE_BYTES", 1000)
    if content:
        (tmp_path / "prices").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        price_source.read_price_source(f"{server_url if is_url else tmp_path}/prices")
