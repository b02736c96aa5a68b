"""Hints for error messages about an unknown name."""

import unicodedata
from collections.abc import Collection, Iterable
from difflib import get_close_matches


def suggest_close_match(word: object, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return " Did you mean X?" with a leading space, or "" if no choice is similar to `word`."""
    matches = get_close_matches(unicodedata.normalize("NFKC", str(word)).lower(), list(choices), 1, cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""


def format_choices_hint(word: object, choices: Collection[str]) -> str:
    return suggest_close_match(word, choices).lstrip() or f"Use one of: {', '.join(choices)}."
