from datetime import UTC, datetime, timedelta
from decimal import Decimal

from tests.ledger.pricing.cards import build_card, compute_prices
from tests.support.ledger import make_usage_event
from tests.support.prerequisites import REPOSITORY_ROOT

EXAMPLE = (REPOSITORY_ROOT / "deploy/rates.example.toml").read_text()
EXTRA_ENTRIES = """
[[rate]]
provider = "openai"
model = "gpt-4"
input_mtok = 1
output_mtok = 1

[[rate]]
provider = "openai"
model = "gpt-4"
from = 2026-06-01
until = 2026-07-01
input_mtok = 2
output_mtok = 2

[[rate]]
provider = "openai"
model = "gpt-4"
above_input_tokens = 5000
input_mtok = 3
output_mtok = 3

[[rate]]
provider = "openai"
model = "gpt-4"
account = "Lab"
input_mtok = 0
output_mtok = 0

[[rate]]
provider = "google"
model = "models/gemini-2.5-pro"
input_mtok = 1
output_mtok = 1

[[rate]]
provider = "tavily"
units.requests = 0.008

[[discount]]
provider = "anthropic"
region = "us"
percent = -10

[[alias]]
provider = "vllm"
model = "mine"
to = "gpt-4o-mini"
to_provider = "openai"
"""
AFTER_TIER_START = datetime(2026, 12, 15, tzinfo=UTC)
JUNE, JULY, NEW_YEAR = (datetime(*day, tzinfo=UTC) for day in [(2026, 6, 1), (2026, 7, 1), (2027, 1, 1)])
CLAUDE = {"provider": "anthropic", "model": "claude-sonnet-4-5"}
NO_MODEL = {"model": "", "billed_input_tokens": None, "billed_output_tokens": None}
PROFILE_ARN = "arn:aws:bedrock:eu-central-2:111122223333:application-inference-profile/support"
CASES = [
    ({}, "0.0028", "own"),
    ({"reported_cost_usd": 9}, "0.0028", "own"),
    ({"reported_cost_usd": 9, "billed_units": {"widgets": 1}}, "9", "reported"),
    ({"ts": datetime(2025, 12, 31, tzinfo=UTC)}, "0.0035", "list"),
    ({"billed_units": {"web_searches": 1}}, "0.0128", "own"),
    ({"service_tier": "batch"}, "0.0014", "own"),
    ({"service_tier": "priority", "ts": AFTER_TIER_START}, "0.00595", "list:tier_fallback"),
    ({"service_tier": "priority"}, "0.00595", "list:tier_fallback"),
    ({"service_tier": "scale"}, "0.0028", "own:tier_fallback"),
    # Exact names only.
    ({"model": "gpt-4o-2024-11-20"}, "0.0035", "list"),
    ({"model": "gpt-4o-2024-11-20", "requested_model": "gpt-4o"}, "0.0028", "own"),
    ({"model": "gpt-4o-mini", "requested_model": "gpt-4o"}, "0.00021", "list"),
    ({"model": "gpt-4.1-pico"}, None, "unpriced:unknown_model"),
    ({"provider": "google", "model": "gemini-2.5-pro"}, "0.0011", "own"),
    # Dates, sizes and accounts.
    ({"model": "gpt-4", "ts": JUNE - timedelta.resolution}, "0.0011", "own"),
    ({"model": "gpt-4", "ts": JUNE}, "0.0022", "own"),
    ({"model": "gpt-4", "ts": JULY}, "0.0011", "own"),
    ({"model": "gpt-4", "billed_input_tokens": 5000}, "0.0051", "own"),
    ({"model": "gpt-4", "billed_input_tokens": 5001}, "0.015303", "own"),
    ({"model": "gpt-4", "billed_input_tokens": 5001, "account": "lab"}, "0", "own"),
    ({"model": "gpt-4", "billed_cache_read_tokens": 1}, "0.0011", "own:parent_rate"),
    # Discounts.
    (CLAUDE, "0.00405", "list"),
    (CLAUDE | {"account": "research"}, "0.00405", "list"),
    (CLAUDE | {"account": "research", "ts": NEW_YEAR}, "0.0037125", "list"),
    (CLAUDE | {"region": "us"}, "0.00495", "list"),
    (CLAUDE | {"reported_cost_usd": 1}, "1", "reported"),
    # Aliases.
    (
        {"provider": "azure", "model": "ada", "requested_model": "search-embeddings", "billed_output_tokens": None},
        "0.0001",
        "list",
    ),
    ({"provider": "aws", "model": PROFILE_ARN, "region": "eu-central-2"}, "0.00495", "list"),
    ({"provider": "llm.internal.example", "model": "support-lora-v3"}, "0.00026", "own"),
    ({"provider": "llm.internal.example", "model": "gpt-4o"}, None, "unpriced:unknown_provider"),
    ({"provider": "gateway.internal.example"}, "0.0028", "own"),
    ({"provider": "vllm", "model": "mine"}, "0.00021", "list"),
    # Spend without a model.
    (NO_MODEL | {"provider": "pinecone", "billed_units": {"read_units": 2.25}}, "0.000036", "own"),
    (
        NO_MODEL | {"provider": "pinecone", "billed_units": {"read_units": 1, "gb": 1}},
        "0.000016",
        "own:unpriced_unit",
    ),
    (NO_MODEL | {"provider": "tavily"}, "0.008", "own"),
    (NO_MODEL | {"provider": "tavily", "billed_units": {"requests": 3}}, "0.024", "own"),
    (NO_MODEL | {"provider": "tavily", "status": "error", "http_status": 429}, None, "no_charge"),
]


def test_every_kind_of_entry_prices_its_calls():
    prices = compute_prices([make_usage_event(**fields) for fields, _, _ in CASES], EXAMPLE + EXTRA_ENTRIES)
    assert [(fields, *price) for (fields, _, _), price in zip(CASES, prices, strict=True)] == [
        (fields, cost and Decimal(cost), basis) for fields, cost, basis in CASES
    ]


def test_a_card_id_depends_on_content_and_not_on_formatting():
    reformatted = (
        EXAMPLE.replace("2.00", '"2"').replace('"openai"', '" OpenAI"').replace("= 2026-01-01", '= "2026-01-01"')
    )
    assert build_card(f"\ufeff# A comment\n{reformatted}".replace("\n", "\r\n")).id == build_card(EXAMPLE).id
    assert build_card(EXAMPLE.replace("2.00", "2.01")).id != build_card(EXAMPLE).id
