from tokenbook_ledger.pricing.card_file import load_card, read_card
from tokenbook_ledger.pricing.timeline import Timeline, TimelineEntry
from tokenbook_ledger.rates.history import list_revision_changes

CARD_TEMPLATE = """
rate = [{{provider = "openai", model = "house-1", input_mtok = {}}}]
discount = [{{provider = "anthropic", percent = 10}}]"""


def test_the_old_values_of_a_repricing_include_only_what_an_earlier_fill_applied():
    first = load_card(None)
    timeline = Timeline.from_card(first)
    for revision, kind, usd in [(2, "fill", 25), (3, "reprice", 2.5)]:
        card = read_card(CARD_TEMPLATE.format(usd), "card", first.list_prices)
        timeline = timeline.copy_with_entry(TimelineEntry(revision, kind, card.id), card)
    changes = [(row.subject, row.key, row.before, row.after) for row in list_revision_changes(timeline, 3)]
    assert changes == [("anthropic", "percent", None, "10"), ("openai house-1", "input_mtok", "25", "2.5")]
    assert list_revision_changes(timeline, 1) == []
