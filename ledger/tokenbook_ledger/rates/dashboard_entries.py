"""Finds the entries that were made in the dashboard, and that a card from an older file would drop."""

from collections.abc import Iterator

from tokenbook_ledger.pricing.card import Card
from tokenbook_schemas.rate_card import Alias, CustomRate

DASHBOARD_NOTE = "Entered in the dashboard"
"""The `note` of such an entry. It is stored in cards, so it must not change."""


def describe_dropped_entries(current: Card, new: Card) -> str | None:
    """An entry is kept if `new` has one for its model with the same values, or with the note and edited values."""
    entries = [item for item in _iter_entries(current) if item[1].note == DASHBOARD_NOTE]
    if not entries:
        return None
    kept = {(name, None if entry.note == DASHBOARD_NOTE else _dump_values(entry)) for name, entry in _iter_entries(new)}
    names = [name for name, entry in entries if not kept & {(name, None), (name, _dump_values(entry))}]
    if not names:
        return None
    return (
        f"This card lacks the price that was entered in the dashboard for {', '.join(names)}."
        " To start from the current card, run `tokenbook rates show > FILE`."
    )


def _iter_entries(card: Card) -> Iterator[tuple[str, CustomRate | Alias]]:
    entries: list[CustomRate | Alias] = [*card.own.rate, *card.own.alias]
    for entry in entries:
        for model in entry.model or ():
            yield f"{card.resolve_provider_id(entry.provider)} {model}".strip(), entry


def _dump_values(entry: CustomRate | Alias) -> str:
    return str(sorted(entry.model_dump(mode="json", exclude={"provider", "model", "note"}).items()))
