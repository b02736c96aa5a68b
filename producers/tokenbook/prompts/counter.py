"""A token counter that needs no vocabulary. A character's cost depends on its class and the previous class.

The costs are in hundredths of a token. Except for emoji, they were fitted to o200k_base by least squares.
"""

from string import ascii_lowercase, ascii_uppercase, digits, punctuation
from typing import NamedTuple

# A character belongs to the first class that lists it. The columns of `_PAIR_COSTS` are in the same order.
_ASCII_CLASSES = (" \t", "aeiouy", ascii_lowercase, ascii_uppercase, digits, "-=*_#", punctuation, "\r\n")
_PAIR_COSTS = (
    (4, 8, 7, 0, 144, 0, 69, 160, 19),  # after: space
    (92, 10, 0, 92, 88, 57, 100, 173, 82),  # after: vowel
    (89, 0, 11, 54, 115, 46, 90, 208, 57),  # after: consonant
    (84, 13, 26, 12, 131, 0, 149, 107, 71),  # after: capital
    (93, 9, 187, 59, 34, 29, 66, 0, 193),  # after: digit
    (74, 65, 81, 101, 150, 8, 125, 0, 108),  # after: rule
    (65, 46, 60, 42, 130, 41, 18, 43, 103),  # after: punctuation
    (57, 0, 43, 63, 0, 59, 29, 0, 0),  # after: line end
    (6, 0, 81, 79, 84, 35, 30, 186, 0),  # after: not ASCII
)
# Outside ASCII, a character's lead byte identifies its script, which adds its own cost.
_SCRIPT_COSTS = (
    (range(0xC0, 0xCE), 48),  # accented Latin
    (range(0xCE, 0xE0), 21),  # Greek, Cyrillic, Hebrew, Arabic
    ((0xE0, 0xE1), 32),  # South Asian
    ((0xE2, 0xE3, 0xEF), 71),  # symbols, kana, wide punctuation
    (range(0xE4, 0xEF), 66),  # Han, Hangul
    (range(0xF0, 0x100), 150),  # emoji
)

_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_ASCII = bytes(range(0x80))
_NON_ASCII = len(_ASCII_CLASSES)  # the last class
_CHAR_CLASS_TABLE = bytes(
    next((index for index, characters in enumerate(_ASCII_CLASSES) if chr(byte) in characters), _NON_ASCII)
    for byte in range(256)
)
_PAIR_COST_TABLE = bytes(_PAIR_COSTS[min(pair >> 4, _NON_ASCII)][min(pair & 15, _NON_ASCII)] for pair in range(256))
_SCRIPT_COST_TABLE = bytes(next((cost for leads, cost in _SCRIPT_COSTS if byte in leads), 0) for byte in range(256))


class TokenCount(NamedTuple):
    """Tokenizers nearly agree on ASCII text and differ widely on other text, so the two are scaled separately."""

    ascii: float
    non_ascii: float = 0.0


def count_tokens(text: str) -> int:
    """Estimate the number of tokens in `text`. `docs/rag.md` gives the error."""
    return max(round(sum(count_tokens_by_charset(text))), 1) if text else 0


def count_tokens_by_charset(text: str) -> TokenCount:
    encoded = text.encode(errors="replace") + b" "  # most of a word's cost is assigned to its end
    classes = encoded.translate(_CHAR_CLASS_TABLE, _UTF8_CONTINUATION_BYTES)
    # Shifting one big integer packs each character's class with the previous one's, without a Python loop.
    packed = int.from_bytes(classes)
    pairs = (packed | packed >> 4).to_bytes(len(classes))
    ascii_cost = sum(pairs.translate(_PAIR_COST_TABLE))
    script_cost = 0 if text.isascii() else sum(encoded.translate(_SCRIPT_COST_TABLE, _ASCII + _UTF8_CONTINUATION_BYTES))
    return TokenCount(ascii_cost / 100, script_cost / 100)
