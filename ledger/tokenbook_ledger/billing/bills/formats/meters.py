"""Parses a cloud meter's name into a model, token class and tier, and its quantity into tokens."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from tokenbook_ledger.billing.bills import lines
from tokenbook_ledger.billing.bills.formats.layout import round_count
from tokenbook_ledger.billing.bills.lines import CACHE_READ, CACHE_WRITE, FEE, INPUT, OUTPUT

SERVICE_TIERS = ("batch", "flex", "priority")
_ABBREVIATIONS = frozendict(
    {"inp": "input", "inpt": "input", "out": "output", "opt": "output", "outp": "output", "outpt": "output"}
    | {"cd": "cached", "cchd": "cached", "ccchd": "cached", "wr": "write", "pp": "priority", "prvw": "preview"}
    | {"txt": "text", "img": "image", "aud": "audio", "rt": "realtime", "trng": "training", "hstng": "hosting"}
    | {"prompt": "input", "completion": "output", "completions": "output", "response": "output"}
)
_CLASS_WORD_PATTERN = re.compile(r"\b(cach\w*|input|output|write)\b")
_FEE_PATTERN = re.compile(
    r"\b(provisioned|reserved|reservation|commitment|storage|hosting|training|tuning|customization|gb)\b"
)
# The first pattern that matches is used, because `grounding` occurs in the meters of several tools.
_TOOL_PATTERNS = frozendict(
    {
        lines.GUARDRAILS: r"guardrail",
        lines.MAPS_SEARCH: r"\bmaps?\b",
        lines.FILE_SEARCH: r"file search|your data|grounded generation",
        lines.WEB_SEARCH: r"web search|search quer|grounding",
        lines.CODE_EXECUTION: r"code (interpreter|execution)|\bcontainer\b",
    }
)
_QUALIFIER_PATTERN = re.compile(
    rf"\b({'|'.join(SERVICE_TIERS)}|cach\w*|creation|read|write|input|output|1 ?[km]|1 ?h|5 ?m|tokens?|count|units?"
    r"|standard|std|predictions?|text(?! embed)|video|gl|glbl|global|dz|dzone|data ?zone|regnl|rgnl|regional|cross"
    r"|region|l ?ctx|(long|short)( co)?|ctx|context|ga|for|per|million|mp|on demand|mantle)\b"
)
_GEMINI_QUALIFIER_PATTERN = re.compile(r"\b((non )?thinking( on| off)?|(native )?image( generation)?)\b")
# These words name a modality, except in a model's name such as `gpt-image-1` or `gpt-4o-mini-audio`.
_MEDIA_WORD_PATTERN = re.compile(r"(\b(?:gpt|native|4o|4o ?mini) (?:audio|image)\b|\bimage (?=\d))|\b(?:audio|image)\b")
_MODALITY_PATTERN = re.compile(r"\b(text|audio|image|video)\b")
_GOOGLE_METHOD_PATTERN = re.compile(r".*\bcontent\b.*\btoken count\b")
_UNIT_MULTIPLIERS = frozendict(k=10**3, thousand=10**3, m=10**6, million=10**6)


class Meter(NamedTuple):
    """The `BillLine` fields that a meter or line item determines."""

    model: str
    token_class: str = ""
    tier: str = ""
    tokens: int | None = None


def parse_meter(name: str, quantity: Decimal | None = None, unit: str = "") -> Meter:
    """A tool's meter has no model. For any other meter that does not count tokens, its full `name` is the model."""
    meter, counts_tokens = _parse_meter_name(name)
    unit_size = _parse_unit_size(unit) if counts_tokens else None
    return meter._replace(tokens=round_count(quantity, unit_size)) if unit_size else meter


@lru_cache(maxsize=4096)
def _parse_meter_name(name: str) -> tuple[Meter, bool]:
    """Return the meter, and whether it counts tokens."""
    words = re.sub(r"[-_:,()\s]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z]|1h)|(?<=1h|LC)(?=[A-Z])", " ", name)).lower()
    text = " ".join(_ABBREVIATIONS.get(word, word) for word in words.split())
    if _FEE_PATTERN.search(text):
        return Meter(name, FEE), False
    if "token" not in text and (tools := [tool for tool, regex in _TOOL_PATTERNS.items() if re.search(regex, text)]):
        return Meter("", tools[0]), False
    token_class = _parse_token_class(text)
    if not token_class and "token" not in text:
        return Meter(name), False
    tier = next((tier for tier in SERVICE_TIERS if tier in text.split()), "")
    return Meter(_parse_model(text, token_class), token_class, tier), True


def _parse_token_class(text: str) -> str:
    """Of `input` and `output`, the first applies: a later one describes the prompt, as in `short input`."""
    words = _CLASS_WORD_PATTERN.findall(text)
    if "write" in words or re.search(r"cach\w* creation", text):
        return CACHE_WRITE
    return CACHE_READ if set(words) - {INPUT, OUTPUT} else next(iter(words), "")


def _parse_model(text: str, token_class: str) -> str:
    """The model precedes the token class, except in Google's `<method> <class> token count <model>`."""
    description = _GOOGLE_METHOD_PATTERN.sub("", text)
    candidates = _CLASS_WORD_PATTERN.split(description)[0], description
    model = next(filter(None, map(_remove_qualifiers, candidates)), "")
    if "gemini" not in model:
        return "-".join(model.split())
    # Any Gemini model has `image` in its meter for image input. An image model has it for output and other modalities.
    is_image_model = "image" in text and (token_class == OUTPUT or len(_MODALITY_PATTERN.findall(text)) > 1)
    return "-".join(_GEMINI_QUALIFIER_PATTERN.sub(" ", model).split() + ["image"] * is_image_model)


def _remove_qualifiers(text: str) -> str:
    text = text if "gemini" in text and "audio" not in text else _MEDIA_WORD_PATTERN.sub(r"\1", text)
    return _QUALIFIER_PATTERN.sub(" ", text).strip()


def _parse_unit_size(unit: str) -> int | None:
    """Return the tokens per `1K`, `1M tokens`, `1000000 Tokens` or `count`, or None if unknown, as for `Units`."""
    match = re.fullmatch(r"(\d[\d,]*)?[ _]?(k|m|thousand|million)?[ _]?(tokens?|count)?", unit.lower())
    if not unit or not match:
        return None
    return int((match[1] or "1").replace(",", "")) * _UNIT_MULTIPLIERS.get(match[2], 1)
