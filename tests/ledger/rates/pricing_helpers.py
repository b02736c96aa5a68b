from copy import deepcopy
from decimal import Decimal
from functools import cache

from genai_prices import types
from genai_prices.data import providers

from tokenbook_ledger.pricing import snapshot, timeline
from tokenbook_ledger.pricing.list_prices import ListPrices
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.storage.events import read_events


def build_discount_toml(percent):
    return f'[[discount]]\nprovider = "openai"\npercent = {percent}\n'


def query_total_cost(db):
    return db.query_value("SELECT sum(billed_cost_usd) FROM usage_hourly")


def assert_priced_by_the_timeline(db):
    stored = read_events(db, "true")
    assert stored.equals(price_events(stored, timeline.load_timeline(db)))


@cache
def build_next_list_prices():
    """Simulate a genai-prices release that doubles the price of gpt-4o for all dates and adds gpt-99."""
    openai = deepcopy(next(provider for provider in providers if provider.id == "openai"))
    openai.find_model("gpt-4o").prices = types.ModelPrice(input_mtok=Decimal(5), output_mtok=Decimal(20))
    rates = types.ModelPrice(input_mtok=Decimal(10), output_mtok=Decimal(10))
    openai.models.append(types.ModelInfo("gpt-99", types.ClauseEquals("gpt-99"), prices=rates))
    next_providers = [openai if provider.id == "openai" else provider for provider in providers]
    return ListPrices(snapshot.serialize_prices(next_providers, "genai-prices 9.9"))


def upgrade_genai_prices(monkeypatch):
    monkeypatch.setattr(ListPrices, "load_installed", build_next_list_prices)
