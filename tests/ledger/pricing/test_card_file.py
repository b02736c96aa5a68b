import pytest

from tests.ledger.pricing.cards import build_card
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing.card_file import read_card
from tokenbook_ledger.pricing.list_prices import ListPrices
from tokenbook_schemas.limits import MAX_CARD_BYTES

RATE = '\n[[rate]]\nprovider = "openai"\nmodel = "gpt-4o"\n'
VALID_RATE = RATE + "input_mtok = 1\noutput_mtok = 2\n"
ALIAS = '[[alias]]\nprovider = "azure"\nmodel = "x"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RATE + "input_mtok = 1,5", "this is not valid TOML: .*line 5.*: input_mtok = 1,5"),
        (
            VALID_RATE + "cache_reed_mtok = 1",
            r":2: \[\[rate]] 1, cache_reed_mtok: unknown key. Did you mean cache_read_mtok",
        ),
        (VALID_RATE + 'acount = "a"', "acount: unknown key. Did you mean account"),
        (VALID_RATE + RATE + 'input_mtok = "$2"', r":8: \[\[rate]] 2, input_mtok: write a plain number"),
        *(
            (RATE + f"input_mtok = {value}", "input_mtok: ")
            for value in ("-1", "nan", "inf", "true", "1e-999999", "1e99")
        ),
        (RATE, "it has no price"),
        (RATE + "input_mtok = 1", "output_mtok: this price is missing, and gpt-4o bills it"),
        (RATE + "cache_read_mtok = 1", "input_mtok: this price is missing"),
        (VALID_RATE + "cache_read_mtok = 1\ninput_audio_mtok = 1", "cache_audio_read_mtok: this price is missing"),
        (VALID_RATE + "units.input_tokens = 1", "input_mtok already prices this unit"),
        (VALID_RATE + "units.x = { usd = 1, per = 0 }", "units.x.per: must be greater"),
        (VALID_RATE + "".join(f"units.u{index} = 1\n" for index in range(201)), "at most 200 units"),
        (VALID_RATE + VALID_RATE + 'tier = "default"', r"\[\[rate]] 2: \[\[rate]] 1 covers the same calls"),
        (VALID_RATE + 'from = "01/02/2027"', "from: write the date as YYYY-MM-DD"),
        (VALID_RATE + "from = 2027-01-01\nuntil = 2027-01-01", "`until` must be later"),
        (VALID_RATE.replace("[[rate]]", "[rate]"), r"rate: begin each entry with \[\[rate]]"),
        (VALID_RATE.replace("rate", "rates"), "rates: unknown key. Did you mean rate"),
        (VALID_RATE + "units.x = { usd = 1, pre = 2 }", "units.x.pre: unknown key. Did you mean per"),
        (ALIAS + 'to = "gpt-4o"\nacount = "a"', "acount: unknown key. Did you mean account"),
        ("[[discount]]\npercent = 5", "provider: this key is required"),
        ('[[discount]]\nprovider = "openai"\npercent = 101', "percent: must be less than or equal to 100"),
        ('[[discount]]\nprovider = "antropic"\npercent = 5', "no list prices to discount. Did you mean anthropic"),
        ('[[discount]]\nprovider = "openai"\nmodel = "gtp-4o"\npercent = 5', "model: openai lists no model gtp-4o"),
        (ALIAS + 'to = "gpt-4oo"', "to: azure lists no model gpt-4oo"),
        (ALIAS, "set `model` and `to`"),
        (VALID_RATE + '[[alias]]\nprovider = "openai"\nto_provider = "azure"', "maps all of openai's calls to another"),
        *((text, "lone surrogate") for text in ('"\ud800" = 1', "# \ud800", VALID_RATE + 'note = "\ud800"')),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * (MAX_CARD_BYTES + 1), "at most 2 MiB"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_an_invalid_card_is_rejected_with_the_location_and_cause(text, message):
    with pytest.raises(UserError, match=f"(?m)^rates.toml.*{message}"):
        build_card(text)


def test_a_syntax_error_quotes_its_line_regardless_of_file_name_and_line_endings():
    with pytest.raises(UserError, match=r"line 2, column 5\): b = \?$"):
        read_card("\ufeffa = 1\r\nb = ?\r\n", "at line 99.toml", ListPrices.load_installed())


@pytest.mark.parametrize(
    "entry", [VALID_RATE + "unknown = 1", RATE + "input_mtok = -1", RATE], ids=["key", "value", "price"]
)
def test_at_most_20_errors_are_reported(entry):
    with pytest.raises(UserError) as caught:
        build_card(entry * 30)
    assert len(str(caught.value).splitlines()) == 20
