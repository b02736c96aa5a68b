"""A service with OpenTelemetry's OpenAI instrumentation and exporter. It patches the SDK, so it runs in a subprocess.

Arguments: the provider's URL, then `tapped` to also enable the tap. The exporter reads its settings from OTEL_*.
"""

import sys
from contextlib import suppress

import openai
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import tokenbook

SECRET = "the launch code is swordfish"


def call_all_endpoints(client):
    messages = [{"role": "user", "content": f"{SECRET}. " * 300}]
    request = {"model": "gpt-5.2", "messages": messages}
    client.chat.completions.create(**request)
    client.chat.completions.create(**request, reasoning_effort="high")
    list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    client.responses.create(model="gpt-5.4-mini", input=messages)
    for _ in range(2):
        client.embeddings.create(model="text-embedding-3-small", input=SECRET)
    with suppress(openai.BadRequestError):
        client.chat.completions.create(**request, extra_headers={"x-demo-fault": "400"})
    with client.chat.completions.create(**request, stream=True, extra_headers={"x-demo-stall-after": "2"}) as stream:
        next(stream)


def main(provider_url, mode="untapped"):
    tracer_provider = TracerProvider()
    tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(tracer_provider)
    OpenAIInstrumentor().instrument()
    client = openai.OpenAI(base_url=f"{provider_url}/v1", api_key="dummy")
    if mode == "tapped":
        tokenbook.init(service="support-api")
        tokenbook.wrap(client, provider="openai")
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 9999}
    with trace.get_tracer("app").start_as_current_span("invoke_agent", attributes=agent):
        call_all_endpoints(client)
        with tokenbook.tags(trace_id="ans_1"):
            call_all_endpoints(client)
    assert tracer_provider.force_flush(90_000)
    assert mode == "untapped" or tokenbook.flush(90)


if __name__ == "__main__":
    main(*sys.argv[1:])
