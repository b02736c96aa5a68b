"""OpenAI's cost and usage exports. The dashboard's CSV and JSON and the admin API have the same fields."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from tokenbook_ledger.billing.bills import lines
from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.formats.layout import Layout, build_line, build_token_lines, round_count
from tokenbook_ledger.billing.bills.formats.meters import Meter
from tokenbook_ledger.billing.bills.lines import CACHE_READ, CACHE_WRITE, FEE, INPUT, OUTPUT, ZERO, BillLine
from tokenbook_ledger.pricing import names

_TIME_COLUMNS = "start_time start_time_iso timestamp"
_LABELS = frozendict(end="end_time end_time_iso", project="project_name project_id", key="api_key_name api_key_id")
_TOKEN_CLASS_BY_KEYWORD = frozendict(write=CACHE_WRITE, cache=CACHE_READ, input=INPUT, output=OUTPUT)
_OTHER_CLASS_BY_KEYWORD = (
    *((keyword, FEE) for keyword in ("storage", "scale tier", "training")),
    ("web search", lines.WEB_SEARCH),
    ("file search", lines.FILE_SEARCH),
    ("code interpreter", lines.CODE_EXECUTION),
)
_IMAGES_FEED = "images"
_TOKENS_PER_UNIT = frozendict({"tokens": 1, "1000_tokens": 1000})
_EMPTY_EXPORT_KEYS = frozenset({"object", "starttime", "endtime", "starttimeiso", "endtimeiso"})


def _parse_line_item(item: str, token_type: str) -> Meter:
    """Parse `[<tier> | ]<model>[ <modality>], <token type>[, long context]`, or a product name without a comma."""
    tier_prefix, _, rest = item.lower().rpartition("|")
    model, _, suffix = (part.strip() for part in rest.partition(","))
    token_type = token_type.lower() or suffix
    token_class = next((name for keyword, name in _TOKEN_CLASS_BY_KEYWORD.items() if keyword in token_type), "")
    for keyword, name in _OTHER_CLASS_BY_KEYWORD:
        if keyword in item.lower().replace("_", " ") and (name == FEE or not token_class or keyword in model):
            return Meter(item if name == FEE else "", name)
    return Meter(re.sub(r" (text|audio|image)$", "", model), token_class, _parse_tier(tier_prefix))


def _parse_tier(name: str) -> str:
    return names.normalize_tier(re.sub(r"[- ](api|tier)$", "", name.strip().lower()))


def _parse_cost_row(row: Row) -> Iterator[BillLine]:
    if row["cost"] is None:
        return
    meter = _parse_line_item(row["item"] or row["model"], row["token_type"])
    if row["model"] and meter.token_class in ("", *lines.TOKEN_CLASSES):
        meter = meter._replace(model=row["model"])
    if unit_size := _TOKENS_PER_UNIT.get(row["unit"].lower()):
        meter = meter._replace(tokens=round_count(row["quantity"], unit_size))
    yield build_line("openai", row, **meter._asdict())


def _parse_usage_row(row: Row, feed: str) -> list[BillLine]:
    cache_read = row["cached"] or ZERO
    cache_write = row["written"] or (row["written_30m"] or ZERO) + (row["written_12h"] or ZERO)
    uncached, output = (row["input"] or ZERO) - cache_read - cache_write, row["output"] or ZERO
    if row["uncached"] is None and row["input_text"] is None:
        # Exports from 2024 lack these two columns, and exclude audio from the input and output counts.
        uncached, output = uncached + (row["input_audio"] or ZERO), output + (row["output_audio"] or ZERO)
    feed = lines.EMBEDDINGS_FEED if lines.is_embedding(row["model"]) else feed
    tier = "batch" if row["batch"].lower() == "true" else _parse_tier(row["tier"])
    counts = uncached, cache_read, cache_write, output
    return build_token_lines(build_line("openai", row, feed=feed, tier=tier), counts, row["requests"])


def _build_usage_layout(feed: str, columns: ColumnSpec) -> Layout:
    return Layout(f"OpenAI {feed} usage", columns, lambda row: _parse_usage_row(row, feed), "openai", feed)


_COST_COLUMNS = ColumnSpec(
    "time cost",
    _TIME_COLUMNS,
    labels={"item": "line_item", "model": "model", "token_type": "token_type", "unit": "quantity_unit"}
    | {"currency": "amount_currency", **_LABELS},
    amounts={"cost": "amount_value", "quantity": "quantity"},
)
_USAGE_COLUMNS = ColumnSpec(
    "time input output",
    _TIME_COLUMNS,
    labels={"model": "model", "batch": "batch", "tier": "service_tier", **_LABELS},
    counts={
        "requests": "num_model_requests",
        "input": "input_tokens",
        "output": "output_tokens",
        "uncached": "input_uncached_tokens",
        "cached": "input_cached_tokens",
        "written": "input_cache_write_tokens",
        "written_30m": "input_cache_write_30m_tokens",
        "written_12h": "input_cache_write_12h_tokens",
        "input_text": "input_text_tokens",
        "input_audio": "input_audio_tokens",
        "output_audio": "output_audio_tokens",
    },
)
COST = Layout("OpenAI cost export", _COST_COLUMNS, _parse_cost_row, "openai")
COMPLETIONS = _build_usage_layout(lines.COMPLETIONS_FEED, _USAGE_COLUMNS)
EMBEDDINGS = _build_usage_layout(lines.EMBEDDINGS_FEED, replace(_USAGE_COLUMNS, required_fields="time input requests"))
IMAGES = Layout(
    "OpenAI images usage",
    ColumnSpec("time images", _TIME_COLUMNS, counts={"images": "images", "requests": "num_model_requests"}),
    lambda row: (),
    "openai",
    _IMAGES_FEED,
    is_comparable=False,
    note="Images: {images:,.0f}. Requests: {requests:,.0f}. This export has neither cost nor tokens, so it was not"
    " compared or stored. The cost export includes these images.",
)
LAYOUTS = (COST, COMPLETIONS, EMBEDDINGS, IMAGES)


def detect_empty_export_layout(keys: Collection[str], file_name: str) -> Layout | None:
    """An export of days without usage has only time columns, so `file_name` determines its layout."""
    if not {"starttime", "endtime"} <= set(keys) - {""} <= _EMPTY_EXPORT_KEYS:
        return None
    layout_by_keyword = {"embedding": EMBEDDINGS, "image": IMAGES, "usage": COMPLETIONS}
    layout = next((layout for keyword, layout in layout_by_keyword.items() if keyword in file_name.lower()), COST)
    return replace(layout, columns=replace(layout.columns, required_fields="time"))
