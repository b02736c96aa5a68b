"""Replaces prose, random ids and clock-dependent values by placeholders. A value in another format is not replaced."""

import io
import json
import re

import polars as pl

TEXT = "<text>"
PROSE_KEYS = {
    *("advice", "because", "built_in", "description", "detail", "errorMessage", "message", "next_step"),
    *("notes", "partial_reasons", "previous_partial_reasons", "problems", "summary", "warnings"),
}
# These keys hold prose only in the named arrays. Elsewhere they hold an enumeration value or the request's own text.
NESTED_PROSE_KEYS = {("errors", "cause")}
PINNED_HEADERS = ("content-type", "content-disposition", "www-authenticate", "x-content-type-options")

# The fixed data ends before May 2026, and open-ended periods end in 2100. Dates in between come from the clock.
_CLOCK_MONTH = r"(?:2026-(?:0[5-9]|1\d)|202[7-9]-\d\d|20[3-9]\d-\d\d)"
_CLOCK_DATE = rf"{_CLOCK_MONTH}-\d\d"
_VALUE_PATTERNS = {
    # The fraction is omitted whenever the clock's microsecond is 0.
    rf"{_CLOCK_DATE}T\d\d:\d\d:\d\d(\.\d{{6}})?Z": "<YYYY-MM-DDThh:mm:ss[.ffffff]Z>",
    # A budget alert's identity starts with its period.
    rf"{_CLOCK_DATE}(?P<suffix>,.+)?": r"<YYYY-MM-DD>\g<suffix>",
    rf"{_CLOCK_MONTH}(?P<suffix>,.+)?": r"<YYYY-MM>\g<suffix>",
}
_KEY_PATTERNS = {
    "alert_id": (r"[0-9a-f]{32}", "<32 hex digits>"),
    "bill": (r"[0-9a-f]{12}", "<12 hex digits>"),
    "digest": (r"[0-9a-f]{32}", "<32 hex digits>"),
    "entry_id": (r"[0-9a-f]{32}", "<32 hex digits>"),
    "next_cursor": (r"[\w-]+", "<base64url>"),
    "id": (r"(?P<prefix>msg_)?[0-9a-f]{32}", r"\g<prefix><32 hex digits>"),
    "level_key": (r"[0-9a-f]{32}", "<32 hex digits>"),
    "kafka": (r"127\.0\.0\.1:\d+", "127.0.0.1:<port>"),
    "list_prices": (r"genai-prices \d\S*", "genai-prices <version>"),
    "token": (r"tb_[\w-]{43}", "tb_<43 base64url characters>"),
    "topic": (r"test\.[0-9a-f]{32}", "test.<32 hex digits>"),
}
_CLOCK_METRIC = re.compile(r"(tokenbook_\w+_timestamp_seconds|tokenbook_pipeline_lag_seconds) (?!0\.0$)[\d.e+-]+")


def normalize_response(response, installed_card_id):
    """`installed_card_id` is the id of the first rate card, a hash of the installed list prices."""
    headers = {name: response.headers[name] for name in PINNED_HEADERS if name in response.headers}
    content = response.content.replace(installed_card_id.encode(), b"<installed card id>")
    match headers.get("content-type", "").partition(";")[0]:
        case "application/json":
            body = normalize_json(json.loads(content))
        case "application/x-ndjson":
            body = [normalize_json(json.loads(line)) for line in content.splitlines()]
        case "application/vnd.apache.parquet":
            frame = pl.read_parquet(io.BytesIO(response.content))
            body = {"columns": [f"{name} {kind}" for name, kind in frame.schema.items()], "row_count": frame.height}
        case "text/plain":
            body = [_normalize_metric(line) for line in content.decode().splitlines()]
        case _:
            body = content.decode().splitlines(keepends=True)
    if headers.get("content-type") == "application/json":
        del headers["content-type"]  # the default, omitted to keep the snapshots short
    return {"status": response.status_code, "body": body} | ({"headers": headers} if headers else {})


def normalize_json(value, key=None, parent_key=None):
    if isinstance(value, dict):
        if value.keys() == {"done", "total"}:  # progress counts duplicate rows until ClickHouse merges them
            return {name: f"<{type(count).__name__}>" for name, count in value.items()}
        if value.keys() >= {"hop", "state"}:  # health depends on the ages of the worker's reports
            is_pipeline = "hops" in value
            value = value | {"state": "<state>", "next_step": TEXT}
            value |= {"hop": "<hop or null>", "firing_alerts": "<names>"} if is_pipeline else {}
        if value.get("actor") == "migrate":  # the only rate revision whose `reason` the product writes
            value = value | {"reason": normalize_json(value["reason"], "message")}
        return {name: normalize_json(item, name, key) for name, item in value.items()}
    if isinstance(value, list):
        return [normalize_json(item, key, parent_key) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if key in PROSE_KEYS or (parent_key, key) in NESTED_PROSE_KEYS:
        return TEXT
    patterns = [*_VALUE_PATTERNS.items(), *([_KEY_PATTERNS[key]] if key in _KEY_PATTERNS else [])]
    for pattern, placeholder in patterns:
        if match := re.fullmatch(pattern, value):
            return match.expand(placeholder)
    return value


def _normalize_metric(line):
    if match := _CLOCK_METRIC.fullmatch(line):
        return f"{match[1]} <seconds>"
    return re.sub(r"^(# HELP \S+) .+", rf"\1 {TEXT}", line)
