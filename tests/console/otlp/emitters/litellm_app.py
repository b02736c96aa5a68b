"""Makes one LiteLLM call for each case on standard input. The exporter reads its settings from OTEL_*."""

import asyncio
import json
import os
import sys
from contextlib import suppress

import litellm
import openai
from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER
from opentelemetry.sdk._logs import export

MESSAGES = [{"role": "user", "content": "the launch code is swordfish"}]
OPTIONS_BY_CASE = {
    "fast speed": {"speed": "fast"},
    "code execution": {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]},
}


def start_call(case):
    """The proxy sets these keys of `metadata` from the caller's virtual key."""
    metadata = {
        "user_api_key_team_id": "team-7",
        "user_api_key_team_alias": "acme",
        "user_api_key_alias": "checkout",
        "user_api_key_end_user_id": case["name"],
    }
    provider = {"google": "gemini", "x-ai": "xai"}.get(case["provider"], case["provider"])
    options = {"model": f"{provider}/{case['model']}", "api_base": case["url"], "api_key": "dummy", "max_retries": 0}
    options["cache"] = dict.fromkeys(("no-cache", "no-store"), not case["name"].startswith("cache "))
    options |= OPTIONS_BY_CASE.get(case["name"], {})
    if case["api"] == "embeddings":
        return litellm.aembedding(input=["swordfish"], metadata=metadata, **options)
    if case["api"] == "responses":
        return litellm.aresponses(input=MESSAGES, stream=case["stream"], litellm_metadata=metadata, **options)
    if case["api"] == "messages":
        options["api_base"] = case["url"].removesuffix("/v1")
        if case["name"].endswith("native"):
            return litellm.anthropic_messages(messages=MESSAGES, max_tokens=9, litellm_metadata=metadata, **options)
    if case["name"].endswith("sync"):
        return asyncio.to_thread(litellm.completion, messages=MESSAGES, metadata=metadata, **options)
    return litellm.acompletion(messages=MESSAGES, stream=case["stream"], metadata=metadata, **options)


def add_exporter_aliases():
    """LITELLM_OTEL_V2 imports three log exporters under names that the latest OpenTelemetry SDK has removed."""
    for prefix in ("Console", "InMemory", ""):
        setattr(export, f"{prefix}LogExporter", getattr(export, f"{prefix}LogRecordExporter"))


async def run_cases(cases):
    litellm.callbacks = ["otel"]
    litellm.cache = litellm.Cache()
    litellm.suppress_debug_info = True
    for case in cases:
        with suppress(openai.APIError):
            response = await start_call(case)
            if case["stream"]:
                async for _ in response:
                    pass
        # LiteLLM writes its cache and its spans in background tasks.
        await asyncio.sleep(0.02)
        await GLOBAL_LOGGING_WORKER.flush()


def run_emitter(cases, uses_version_2):
    """The exporter flushes when the process exits."""
    os.environ["LITELLM_OTEL_V2"] = str(uses_version_2).lower()
    os.environ["OTEL_SERVICE_NAME"] = "litellm_v2" if uses_version_2 else "litellm"
    asyncio.run(run_cases(cases))


def main(cases):
    """LiteLLM takes seconds to import, so each of its two emitters runs in a fork of this process."""
    add_exporter_aliases()
    if child_id := os.fork():
        assert os.waitpid(child_id, 0)[1] == 0
    run_emitter(cases, uses_version_2=bool(child_id))


if __name__ == "__main__":
    main(json.load(sys.stdin))
