"""Counts the tokens in a prompt file, which holds a system prompt as plain text or a request as JSON."""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tokenbook.dialects.values import as_dict, as_dict_list, to_label
from tokenbook.estimates.preflight import count_block_tokens
from tokenbook.prompts import sampling
from tokenbook.prompts.profile import count_framing_tokens
from tokenbook.prompts.splitter import split_prompt
from tokenbook_ledger.config_files import FilePath, read_text
from tokenbook_ledger.errors import UserError

MAX_CHARS = 32 << 20


class PromptTokenCounts(NamedTuple):
    segments: Counter[str]
    model: str | None = None
    """The caller's `model` argument, or else the model named in the request."""


def count_prompt_file(path: FilePath, model: str | None) -> PromptTokenCounts:
    """Detect the format from the content, because a pipe has no file extension."""
    if not (text := read_text(path, MAX_CHARS).strip()):
        raise UserError(f"{path} is empty.")
    has_json_suffix = Path(path).suffix.lower() == ".json"
    try:
        document = json.loads(text)
        is_message_list = any("role" in message for message in as_dict_list(document))
        request = {"messages": document} if is_message_list else as_dict(document)
        prompt = split_prompt(request)
    except (ValueError, RecursionError) as error:
        if has_json_suffix:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        prompt = None
    if not (prompt and prompt.blocks):
        if has_json_suffix:
            raise UserError(f"{path} contains no prompt. Use a request with `messages`, or a list of messages.")
        return PromptTokenCounts(Counter(system=sampling.count_text_tokens(text)), model)
    model = model or to_label(request.get("model") or request.get("modelId"))
    segments = Counter(framing=count_framing_tokens(prompt, model or ""))
    for block in prompt.blocks:
        segments[block.segment] += count_block_tokens(block)
    return PromptTokenCounts(segments, model)
