"""A scripted OpenAI API on loopback, on which real agent frameworks run their tools and handoffs.

An agent's instructions hold its script, so the server keeps no state, and concurrent runs share it:

    with ScriptedProvider() as provider:
        instructions = build_script([call_tool("search", query="a")], [call_tool("transfer_to_writer")])

That agent calls `search` in its first turn and hands off in its second. After its last turn it answers with text.
The server speaks Chat Completions and Responses, streamed or not. Each call is billed `BILLED_COUNTERS`.
"""

import json
import re
import uuid
import zlib

from tests.producers.dialects.replay import SSE, encode_sse
from tests.producers.tap.mock_responses import CHAT_USAGE, RESPONSES, TEXT, build_chat_chunk
from tests.producers.tap.server import MockProviderServer, MockResponse

API_KEY = "dummy-key"
OFFLINE_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": API_KEY,
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
"""Set these before a framework is imported. They turn off its telemetry."""

_SCRIPT = re.compile(r"<script>(.*?)</script>")


def call_tool(name, /, **arguments):
    return {"name": name, "arguments": json.dumps(arguments)}


def build_script(*turns, loop=False):
    """Each turn is a list of `call_tool` results, which run in parallel. `loop` repeats the turns without end.

    `$prompt` in an argument stands for the request's last user message.
    """
    return f"<script>{json.dumps({'turns': turns, 'loop': loop})}</script>"


class ScriptedProvider(MockProviderServer):
    """`requests` lists the request bodies. A response's request id is the last user message, `#` and a unique id."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__()
        self.base_url = f"{self.url}/v1"
        self.set_responses(build_scripted_response)

    def __exit__(self, *exception):
        self.stop()


def build_scripted_response(body):
    request = json.loads(body)
    messages = request.get("messages") or request["input"]
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    prompt = next((_get_text(message) for message in reversed(messages) if message.get("role") == "user"), "")
    tool_calls = _select_tool_calls(request.get("instructions") or "", messages, prompt)
    build_documents = _build_chat_documents if "messages" in request else _build_responses_documents
    document, frames = build_documents(request, tool_calls)
    headers = {"x-request-id": f"{re.sub(r'[^\w-]', '_', prompt, flags=re.ASCII)[:64]}#{uuid.uuid4().hex}"}
    if request.get("stream"):
        return MockResponse([encode_sse(frame) for frame in frames], SSE, headers=headers)
    return MockResponse([json.dumps(document).encode()], headers=headers)


def _get_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _select_tool_calls(instructions, messages, prompt):
    """A tool call's id names its script, so the history tells how many turns the script has had since `prompt`."""
    if not (match := _SCRIPT.search(instructions + "".join(map(_get_text, messages)))):
        return []
    script, id_prefix = json.loads(match[1]), f"call_{zlib.crc32(match[1].encode()):x}"
    turn_index = 0
    for message in messages:
        if message.get("role") == "user":
            turn_index = 0
        elif message.get("role") == "tool" or message.get("type") == "function_call_output":
            turn_index += (message.get("tool_call_id") or message["call_id"]).startswith(f"{id_prefix}_0_")
    if script["loop"]:
        turn_index %= len(script["turns"])
    return [
        {
            "id": f"{id_prefix}_{index}_{uuid.uuid4().hex[:12]}",
            "name": tool_call["name"],
            "arguments": tool_call["arguments"].replace("$prompt", json.dumps(prompt)[1:-1]),
        }
        for turn in script["turns"][turn_index : turn_index + 1]
        for index, tool_call in enumerate(turn)
    ]


def _build_chat_documents(request, tool_calls):
    message = {"role": "assistant", "content": None if tool_calls else TEXT}
    if tool_calls:
        message["tool_calls"] = [
            {"index": index, "id": call.pop("id"), "type": "function", "function": call}
            for index, call in enumerate(tool_calls)
        ]
    finish_reason = "tool_calls" if tool_calls else "stop"
    identity = {"id": f"chatcmpl-{uuid.uuid4().hex}", "model": request["model"]}
    usage_chunk = build_chat_chunk(usage=CHAT_USAGE, **identity)
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    deltas = [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
    frames = [
        *(build_chat_chunk(delta, **identity) for delta in deltas),
        build_chat_chunk({}, finish_reason, **identity),
    ]
    frames += [usage_chunk] if request.get("stream_options", {}).get("include_usage") else []
    return {**usage_chunk, "object": "chat.completion", "choices": [choice]}, [*frames, "[DONE]"]


def _build_responses_documents(request, tool_calls):
    output = [{"type": "function_call", "call_id": call["id"], "status": "completed", **call} for call in tool_calls]
    output = output or RESPONSES.json_body["output"]
    response = {**RESPONSES.json_body, "id": f"resp_{uuid.uuid4().hex}", "model": request["model"], "output": output}
    frames = [
        {"type": "response.created", "response": {**response, "status": "in_progress", "output": [], "usage": None}},
        *(
            {"type": f"response.output_item.{state}", "output_index": index, "item": item}
            for index, item in enumerate(output)
            for state in ("added", "done")
        ),
        {"type": "response.completed", "response": response},
    ]
    return response, [{**frame, "sequence_number": index} for index, frame in enumerate(frames)]
