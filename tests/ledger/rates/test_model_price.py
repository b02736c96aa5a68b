"""Editing one model's price in a card's text. No test here needs the database."""

from dataclasses import replace
from decimal import Decimal

import pytest

from tokenbook_ledger.pricing.card_file import load_card, read_card
from tokenbook_ledger.pricing.tariff import TariffKey
from tokenbook_ledger.rates.dashboard_entries import describe_dropped_entries
from tokenbook_ledger.rates.model_price import ModelPrice, build_card, find_model_price

PRICE = ModelPrice("openai", "house-1", {"input_tokens": Decimal("1.25"), "output_tokens": Decimal(5)})
ALIAS = ModelPrice("openai", "house-1", alias_model="gpt-4o")
TABLES = """# Contract of 2026
name = "contract"

[[rate]]
provider = "openai"
model = "house-1"
account = "prod" # negotiated
input_mtok = 0.123456789012345678
output_mtok = 2

[[discount]]
provider = "anthropic"
percent = 10"""
INLINE_TABLES = 'rate = [{provider = "pinecone",\n  units = {reads = 0.1},}]\nalias = []\n'
INTERLEAVED_TABLES = f'{TABLES}\n[[rate]]\nprovider = "pinecone"\n[rate.units]\nreads = 0.1\n'


@pytest.fixture(scope="module")
def parse_card():
    list_prices = load_card(None).list_prices
    return lambda text: read_card(text, "card", list_prices)


@pytest.mark.parametrize("price", [PRICE, ALIAS], ids=["rate", "alias"])
@pytest.mark.parametrize("text", ["", TABLES, INLINE_TABLES, INTERLEAVED_TABLES], ids=range(4))
def test_other_entries_and_comments_remain(parse_card, text, price):
    current = parse_card(text)
    card = build_card(current, price)
    assert [entry for entry in card.entries if not entry.note] == current.entries
    assert find_model_price(card, "OpenAI", "House-1") == replace(price, provider="OpenAI", model="House-1")
    assert card.text.count("#") == text.count("#")
    assert card.list_prices is current.list_prices


def test_a_second_price_replaces_the_first(parse_card):
    card = parse_card(TABLES)
    first = build_card(card, PRICE)
    assert build_card(first, ALIAS).id == build_card(card, ALIAS).id
    assert build_card(build_card(first, ALIAS), PRICE).id == first.id


def test_an_entry_for_several_models_remains_for_the_others(parse_card):
    text = '[[rate]]\nprovider = "openai"\nmodel = ["House-1", "house-2"]\ninput_mtok = 3\noutput_mtok = 4'
    card = build_card(parse_card(text), PRICE)
    rates = [(rate.model, rate.input_mtok) for rate in card.own.rate]
    assert rates == [(("house-2",), 3), (("house-1",), Decimal("1.25"))]


def test_the_price_of_a_gateways_model_names_the_provider_behind_it(parse_card):
    price = replace(PRICE, provider="proxy")
    card = build_card(parse_card('[[alias]]\nprovider = "proxy"\nto_provider = "openai"'), price)
    assert find_model_price(card, "proxy", "house-1") == price
    assert card.resolve_tariff_at(TariffKey("proxy", "house-1"), 0).priced_as == "openai/house-1"


def test_names_and_custom_units_remain_text(parse_card):
    price = ModelPrice("self.hosted", 'a"\n[[discount]]\\', {"gpu.seconds": Decimal("0.00000042")})
    card = build_card(parse_card(""), price)
    assert (len(card.entries), find_model_price(card, price.provider, price.model)) == (1, price)


def test_only_a_card_that_lacks_a_dashboard_entry_drops_it(parse_card):
    current = build_card(parse_card(TABLES), PRICE)
    without_note = current.text.replace('note = "Entered in the dashboard"', "")
    for text in (current.text, current.text.replace("1.25", "1.5"), without_note):
        assert describe_dropped_entries(current, parse_card(text)) is None
    for text in (TABLES, without_note.replace("1.25", "1.5")):
        assert "in the dashboard for openai house-1." in describe_dropped_entries(current, parse_card(text))
