"""Splits a request into the blocks that the model reads, for the OpenAI, Anthropic, Gemini and Bedrock formats."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tokenbook.dialects.values import Json, as_dict, as_dict_list, to_count

type Segment = Literal["system", "tools", "history", "chunk", "question"]

_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction", "preamble")
_TURN_KEYS = ("messages", "contents", "input", "prompt", "inputText")
_OUTPUT_CAP_KEYS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens"),
    *("max_new_tokens", "max_gen_len", "maxTokenCount", "num_predict"),
)
_CONFIG_KEYS = ("generationConfig", "generation_config", "inferenceConfig", "textGenerationConfig", "options")
_DOCUMENT_TYPES = frozenset(("document", "search_result", "searchResult"))
_TOOL_RESULT_TYPES = frozenset(("tool_result", "toolResult", "functionResponse", "function_response"))
_ATTACHMENT_TYPES = frozenset(
    (
        *("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "input_file", "bytes"),
        *("inlineData", "inline_data", "fileData", "file_data", "base64", "url", "s3Location", "item_reference"),
    )
)
_IGNORED_TYPES = frozenset(("thinking", "redacted_thinking", "reasoning", "reasoningContent"))
_NON_PROMPT_KEYS = frozenset(("type", "cache_control", "id", "status", "thoughtSignature", "thought_signature"))
_PART_TYPES = _DOCUMENT_TYPES | _TOOL_RESULT_TYPES | _ATTACHMENT_TYPES | _IGNORED_TYPES


class Block(NamedTuple):
    segment: Segment
    text: str
    opaque: bool = False
    """`text` only identifies content whose size only the provider knows, such as an image or stored context."""
    tool: str | None = None
    """The tool's name, if the block defines a tool."""


class Prompt(NamedTuple):
    blocks: list[Block]
    message_count: int
    history_messages: int
    output_cap: int | None
    has_breakpoint: bool
    """The request has a cache breakpoint."""


def split_prompt(request: Json, chunks: Sequence[str] = ()) -> Prompt:
    """The question is the last message that a user wrote. Tool calls and results after it count as history."""
    extractor = _BlockExtractor()
    blocks = list(extractor.iter_tool_blocks(request))
    stored_context = request.get("cachedContent") or request.get("cached_content") or as_dict(request.get("prompt"))
    if stored_context:
        blocks.append(Block("system", _dump_json(stored_context), opaque=True))
    system = [request[key] for key in _SYSTEM_KEYS if request.get(key)]
    blocks += extractor.iter_content_blocks("system", system)
    if any(map(request.get, ("previous_response_id", "conversation", "previous_interaction_id"))):
        blocks.append(Block("history", "", opaque=True))

    turns = _extract_turns(request)
    question_index = next((index for index in reversed(range(len(turns))) if _is_question(turns[index])), None)
    history_count = 0
    for index, turn in enumerate(turns):
        segment: Segment = "history"
        if turn.get("role") in ("system", "developer"):
            segment = "system"
        elif index == question_index:
            segment = "question"
            if type(documents := request.get("documents")) is list:
                blocks += [Block("chunk", _dump_json(document)) for document in documents]
        history_count += segment == "history"
        blocks += extractor.iter_content_blocks(segment, turn)
    if extractor.has_search_tool:
        blocks.append(Block("chunk", "", opaque=True))
    configs = (request, *(as_dict(request.get(key)) for key in _CONFIG_KEYS))
    output_cap = next((to_count(config[key]) for config in configs for key in _OUTPUT_CAP_KEYS if config.get(key)), 0)
    blocks, message_count = _split_chunk_blocks(blocks, chunks), len(turns) + len(system)
    has_breakpoint = extractor.has_breakpoint or "cache_control" in request
    return Prompt(blocks, message_count, history_count, output_cap or None, has_breakpoint)


class _BlockExtractor:
    has_breakpoint = False
    has_search_tool = False

    def iter_tool_blocks(self, request: Json) -> Iterator[Block]:
        entries = request.get("tools") or request.get("functions") or as_dict(request.get("toolConfig")).get("tools")
        for entry in as_dict_list(entries):
            if self._is_cache_point(entry):
                continue
            declarations = as_dict_list(entry.get("functionDeclarations") or entry.get("function_declarations"))
            for tool in declarations or [entry]:
                spec = as_dict(tool.get("function") or tool.get("toolSpec") or tool.get("custom")) or tool
                name = spec.get("name")
                if type(name) is str and tool.get("type") in (None, "function", "custom"):
                    yield Block("tools", _dump_prompt_fields(spec), tool=name)
                else:  # a server-side tool: the provider bills its instructions and results as input
                    is_search = "search" in str(tool.get("type") or list(tool)).lower()
                    self.has_search_tool |= is_search
                    yield Block("tools", _dump_json(tool), opaque=not is_search)
        config = as_dict(request.get("generationConfig"))
        for schema in (
            as_dict(request.get("response_format")).get("json_schema"),
            *(as_dict(as_dict(request.get(key)).get("format")).get("schema") for key in ("text", "output_config")),
            *map(config.get, ("responseSchema", "responseJsonSchema")),
        ):
            if schema:
                yield Block("tools", _dump_json(schema))

    def iter_content_blocks(self, segment: Segment, value: Any) -> Iterator[Block]:
        """`value` is a message, a message part, or a list of either."""
        if type(value) is str:
            if value:
                yield Block(segment, value)
        elif type(value) is list:
            for item in value:
                yield from self.iter_content_blocks(segment, item)
        elif type(value) is dict and not self._is_cache_point(value):
            yield from self._iter_part_blocks(segment, value)

    def _iter_part_blocks(self, segment: Segment, part: Json) -> Iterator[Block]:
        part_type = _get_part_type(part)
        payload = as_dict(part.get(part_type)) or part
        if part_type in _IGNORED_TYPES:
            return
        if part_type in _DOCUMENT_TYPES:
            body = payload.get("content") or payload.get("source") or payload.get("data")
            yield from self.iter_content_blocks("chunk" if segment in ("question", "system") else segment, body)
        elif part_type in _ATTACHMENT_TYPES and "role" not in part:
            yield Block(segment, _dump_prompt_fields(part), opaque=True)
        elif type(part.get("text")) is str:
            yield from self.iter_content_blocks(segment, part["text"])
        elif part_type == "text":
            yield from self.iter_content_blocks(segment, part.get("data"))
        elif key := next((key for key in ("content", "parts", "output", "tool_calls") if key in payload), None):
            content_segment: Segment = "history" if part_type in _TOOL_RESULT_TYPES else segment
            yield from self.iter_content_blocks(content_segment, payload[key])
            if key != "tool_calls":
                yield from self.iter_content_blocks(segment, payload.get("tool_calls"))
        else:
            yield Block(segment, _dump_prompt_fields(part))

    def _is_cache_point(self, part: Json) -> bool:
        if part.get("cache_control") or "cachePoint" in part:
            self.has_breakpoint = True
        return "cachePoint" in part


def _get_part_type(part: Json) -> str:
    """OpenAI and Anthropic parts have a `type` field. Gemini and Bedrock use the type as the part's key."""
    declared_type = part.get("type")
    if type(declared_type) is str or "role" in part:
        return declared_type if type(declared_type) is str else "message"
    return next((key for key in part if key in _PART_TYPES), "")


def _extract_turns(request: Json) -> list[Json]:
    turns: object = next((request[key] for key in _TURN_KEYS if type(request.get(key)) in (str, list)), [])
    return as_dict_list(turns) or [{"role": "user", "content": turns}]


def _is_question(turn: Json) -> bool:
    if turn.get("role", "user" if "parts" in turn else None) != "user":
        return False
    parts = as_dict_list(turn.get("content") or turn.get("parts"))
    user_parts = (_get_part_type(part) not in _TOOL_RESULT_TYPES and "cachePoint" not in part for part in parts)
    return not parts or any(user_parts)


def _split_chunk_blocks(blocks: list[Block], chunks: Sequence[str]) -> list[Block]:
    """Split out each chunk once, from the last block that contains it: a copy in an earlier turn is history."""
    if not chunks:
        return blocks
    spans: dict[int, list[tuple[int, int]]] = {}
    searchable = [index for index, block in enumerate(blocks) if not block.opaque and block.segment != "tools"]
    search_order = sorted(searchable, key=lambda index: (blocks[index].segment == "history", -index))
    for chunk in filter(None, map(str.strip, chunks)):
        for variant in _iter_escaped_variants(chunk):
            index = next((index for index in search_order if variant in blocks[index].text), None)
            if index is not None:
                start = blocks[index].text.find(variant)
                spans.setdefault(index, []).append((start, start + len(variant)))
                break
    return [part for index, block in enumerate(blocks) for part in _split_block(block, spans.get(index))]


def _iter_escaped_variants(chunk: str) -> Iterator[str]:
    """Yield `chunk`, then its escaped forms in JSON and in a printed Python list."""
    yield chunk
    escaped = (json.dumps(chunk, ensure_ascii=False), json.dumps(chunk), repr(chunk))
    yield from dict.fromkeys(text[1:-1] for text in escaped if len(text) != len(chunk) + 2)


def _split_block(block: Block, spans: list[tuple[int, int]] | None) -> list[Block]:
    """Split `block` at `spans`. Text between two chunks, such as a number or a source, belongs to the later chunk."""
    if not spans:
        return [block]
    spans.sort()
    start = spans[0][0]
    sub_blocks = [Block(block.segment, block.text[:start])]
    for _, end in spans:
        if end > start:
            sub_blocks.append(Block("chunk", block.text[start:end]))
            start = end
    sub_blocks.append(Block(block.segment, block.text[start:]))
    return [sub_block for sub_block in sub_blocks if sub_block.text]


def _dump_prompt_fields(part: Json) -> str:
    return _dump_json({key: value for key, value in part.items() if key not in _NON_PROMPT_KEYS})


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
