import pytest
from genai_prices import Usage, calc_price

from tokenbook_console.demo.billing import RATES, LedgerEntry, TokenCounts


@pytest.mark.parametrize(("provider_name", "model"), RATES)
def test_rates_are_the_list_prices(provider_name, model):
    tokens = TokenCounts(uncached=1009)
    if "embedding" not in model:
        tokens = tokens._replace(cache_read=2003, output=307)
    if provider_name == "anthropic":
        tokens = tokens._replace(cache_write_5m=401, cache_write_1h=503)
    usage = Usage(
        input_tokens=tokens.input,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_1h_tokens=tokens.cache_write_1h,
        output_tokens=tokens.output,
    )
    list_price = calc_price(usage, model, provider_id=provider_name)
    entry = LedgerEntry("", None, provider_name, model, "", "", "", "ok", 200, tokens, tokens)
    assert entry.cost_usd == list_price.total_price
    assert not isinstance(list_price.model.prices, list), "a model with dated prices would make the demo's rates stale"
