from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ledger.pricing.cards import build_card
from tests.support.ledger import make_usage_event
from tokenbook_ledger.frames import build_event_frame
from tokenbook_ledger.pricing.quote import build_quotes, quote_call
from tokenbook_schemas import limits

EXTREME_CARD = build_card("""
[[rate]]
provider = "x"
model = "m"
input_mtok = 999999999.999999999999999999
output_mtok = 0.000000000000000001
units.widgets = { usd = 1_000_000_000, per = 1 }
units.web_searches = { usd = 1, per = 999_999_999_989 }
[[discount]]
provider = "anthropic"
percent = 33.333333
""")
COUNTS = st.sampled_from([None, 0, 1, limits.MAX_COUNT]) | st.integers(0, 10**6) | st.integers(0, limits.MAX_COUNT)
TEXT = st.text(max_size=8)
MODELS = [
    ("x", "m"),
    ("google", "gemini-2.5-flash"),
    ("groq", "whisper-large-v3"),
    ("anthropic", "claude-sonnet-4-5-20250929"),
]
EVENTS = st.builds(
    lambda names, **fields: make_usage_event(provider=names[0], model=names[1], **fields),
    st.sampled_from(MODELS) | st.tuples(st.text(min_size=1, max_size=8), TEXT),
    ts=st.datetimes(datetime(2020, 1, 2), datetime(2099, 1, 1), timezones=st.just(UTC)),  # noqa: DTZ001
    service_tier=st.just("batch") | TEXT,
    billed_units=st.dictionaries(
        st.sampled_from([name or "?" for name in EXTREME_CARD.units.by_name]),
        st.just(float(limits.MAX_COUNT)) | st.floats(0, limits.MAX_COUNT),
        max_size=40,
    ),
    **dict.fromkeys([*limits.TOKEN_COUNTERS, "estimated_input_tokens", "estimated_output_tokens"], COUNTS),
)


@settings(max_examples=40)
@given(st.lists(EVENTS, min_size=1, max_size=6))
def test_a_cost_is_exact_and_independent_of_the_batch(events):
    frame = build_event_frame(events)
    quotes = build_quotes(frame, EXTREME_CARD)
    assert quotes == [build_quotes(frame[row : row + 1], EXTREME_CARD)[0] for row in range(len(events))]
    for quote in quotes:
        rates = {rate.unit: rate.usd_per_unit for rate in quote.tariff.rates}
        assert all(line.quantity >= 0 for line in quote.lines)
        assert (quote.estimated_cost_usd or 0) >= 0
        if quote.billed_cost_usd is not None:
            exact_cost = sum(Fraction(line.quantity) * rates.get(line.unit, 0) for line in quote.lines)
            assert Fraction(quote.billed_cost_usd) == round(Fraction(exact_cost), 12)


def test_a_quote_has_one_line_per_unit():
    quote = quote_call(
        build_card(), "openai", "gpt-4o", billed_input_tokens=1000, billed_cache_read_tokens=400, billed_units={"x": 2}
    )
    assert [(line.unit, line.quantity, line.cost_usd) for line in quote.lines] == [
        ("input_tokens", 600, Decimal("0.0015")),
        ("cache_read_tokens", 400, Decimal("0.0005")),
        ("x", 2, None),
    ]
    assert (quote.billed_cost_usd, quote.tariff.priced_as, quote.tariff.context_window) == (
        Decimal("0.002"),
        "openai/gpt-4o",
        128_000,
    )
