"""The old and new values of a revision, for the audit log."""

from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.timeline import Timeline
from tokenbook_ledger.rates.diff import iter_differences
from tokenbook_ledger.rates.results import CardDifference
from tokenbook_schemas.rate_card import Alias, CustomRate


def list_revision_changes(timeline: Timeline, revision: int) -> list[CardDifference]:
    """Compare the revision's card with the rates that the start of its period had before. Revision 1 has no changes."""
    entry, previous_card = timeline.get_entry(revision), None
    for earlier in timeline.entries[: revision - 1]:
        if earlier.start <= entry.start < earlier.end:
            card = timeline.cards[earlier.card]
            previous_card = _merge_fill(previous_card, card) if previous_card and earlier.kind == "fill" else card
    return list(iter_differences(previous_card, timeline.cards[entry.card])) if previous_card else []


def _merge_fill(base: Card, fill: Card) -> Card:
    """Add the rates and aliases of `fill` for the models that neither `base` nor its list prices name."""
    own_entries: list[CustomRate | Alias] = [*base.own.rate, *base.own.alias]
    own_models = {(entry.provider, model) for entry in own_entries for model in entry.model or ()}

    def is_unpriced(entry: CustomRate | Alias) -> bool:
        provider = base.resolve_provider_id(entry.provider)
        models = (model for model in entry.model or () if (entry.provider, model) not in own_models)
        return any(not base.list_prices.find_billed_model(provider, model) for model in models)

    rates = (*base.own.rate, *filter(is_unpriced, fill.own.rate))
    aliases = (*base.own.alias, *filter(is_unpriced, fill.own.alias))
    return Card(base.list_prices, base.own.model_copy(update={"rate": rates, "alias": aliases}))
