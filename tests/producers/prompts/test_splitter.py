import json

import pytest

from tokenbook.prompts.splitter import split_prompt

TOOL = {"name": "find", "description": "Finds."}
QUESTION = "Context:\n[1] First doc.\n[2] Second doc.\nWhy?"
CHUNKS = ["Second doc.", " First doc.\n"]
TURNS = [("user", "Hi"), ("assistant", "Hello"), ("user", QUESTION)]
TEXT_MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
REQUESTS = {
    "chat": {
        "messages": [{"role": "developer", "content": "Be kind."}, *TEXT_MESSAGES],
        "tools": [{"type": "function", "function": TOOL}],
        "max_completion_tokens": 50,
    },
    "responses": {
        "instructions": "Be kind.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]} for role, text in TURNS
        ],
        "tools": [{"type": "function", **TOOL}],
        "max_output_tokens": 50,
    },
    "anthropic": {
        "system": [{"type": "text", "text": "Be kind.", "cache_control": {"type": "ephemeral"}}],
        "messages": TEXT_MESSAGES,
        "tools": [TOOL],
        "max_tokens": 50,
    },
    "gemini": {
        "systemInstruction": {"role": "user", "parts": [{"text": "Be kind."}]},
        "contents": [{"role": role.replace("assistant", "model"), "parts": [{"text": text}]} for role, text in TURNS],
        "tools": [{"functionDeclarations": [TOOL]}],
        "generationConfig": {"maxOutputTokens": 50},
    },
    "bedrock": {
        "system": [{"text": "Be kind."}, {"cachePoint": {"type": "default"}}],
        "messages": [{"role": role, "content": [{"text": text}]} for role, text in TURNS],
        "toolConfig": {"tools": [{"toolSpec": TOOL}]},
        "inferenceConfig": {"maxTokens": 50},
    },
}


def describe_blocks(request, chunks=()):
    return [(block.segment, "?" if block.opaque else block.text) for block in split_prompt(request, chunks).blocks]


@pytest.mark.parametrize("name", REQUESTS)
def test_every_format_yields_the_same_segments(name):
    assert describe_blocks(REQUESTS[name], CHUNKS) == [
        ("tools", '{"name":"find","description":"Finds."}'),
        ("system", "Be kind."),
        ("history", "Hi"),
        ("history", "Hello"),
        ("question", "Context:\n[1] "),
        ("chunk", "First doc."),
        ("chunk", "\n[2] Second doc."),
        ("question", "\nWhy?"),
    ]
    prompt = split_prompt(REQUESTS[name])
    assert (prompt.message_count, prompt.history_messages) == (4, 2)
    assert (prompt.output_cap, prompt.blocks[0].tool) == (50, "find")
    assert prompt.has_breakpoint == (name in ("anthropic", "bedrock"))


@pytest.mark.parametrize(
    "later_turns",
    [
        [
            {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "find"}}]},
            {"role": "tool", "content": "A doc."},
        ],
        [{"type": "function_call", "name": "find"}, {"type": "function_call_output", "output": "A doc."}],
        [
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", **TOOL}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "A doc."}]}]},
        ],
        [
            {"role": "assistant", "content": [{"toolUse": {"name": "find"}}]},
            {"role": "user", "content": [{"toolResult": {"content": [{"text": "A doc."}]}}]},
        ],
        [
            {"role": "model", "parts": [{"functionCall": {"name": "find"}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"result": "A doc."}}}]},
        ],
    ],
)
def test_a_tools_result_is_history_unless_marked(later_turns):
    request = {"messages": [{"role": "user", "content": "Why?"}, *later_turns]}
    assert [segment for segment, _ in describe_blocks(request)] == ["question", "history", "history"]
    assert ("chunk", "A doc.") in describe_blocks(request, ["A doc."])


def test_documents_are_chunks_without_a_mark_and_images_are_not_counted():
    content = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "One."}},
        {"type": "search_result", "source": "kb", "content": [{"type": "text", "text": "Two."}]},
        {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
        {"document": {"format": "pdf", "source": {"bytes": "AAAA"}}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"inlineData": {"data": "AAAA"}},
    ]
    assert describe_blocks({"messages": [{"role": "user", "content": content}]}) == [
        *[("chunk", "One."), ("chunk", "Two."), ("chunk", "?"), ("chunk", "?")],
        *[("question", "?"), ("question", "?")],
    ]


def test_a_chunk_counts_once_and_its_copy_in_an_earlier_turn_is_history():
    request = {
        "messages": [{"role": "system", "content": "A doc."}, {"role": "user", "content": "A doc."}, *TEXT_MESSAGES[:1]]
    }
    assert describe_blocks(request, ["A doc.", "A doc.", "Absent", ""])[:2] == [
        ("chunk", "A doc."),
        ("history", "A doc."),
    ]


@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_a_chunk_is_found_in_a_printed_list(serialize):
    chunk = "Línea uno\nand two"
    assert [segment for segment, _ in describe_blocks({"input": serialize([chunk])}, [chunk])] == [
        "question",
        "chunk",
        "question",
    ]
