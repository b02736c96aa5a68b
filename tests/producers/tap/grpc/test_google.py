"""Vertex AI's generated clients, with api_core's wrappers and retries."""

import json
from importlib import import_module

import grpc
import pytest
from google.api.httpbody_pb2 import HttpBody
from google.api_core import exceptions, retry
from google.cloud.aiplatform_v1.services.gen_ai_cache_service import GenAiCacheServiceClient
from google.cloud.aiplatform_v1.types import (
    CachedContent,
    EmbedContentResponse,
    GenerateContentResponse,
    PredictResponse,
    UsageMetadata,
)

import tokenbook
from tests.producers.tap.grpc.channels import both_modes, collect, resolve, run_with_channel
from tests.producers.tap.grpc.messages import PROMPT, assert_fields
from tests.producers.tap.grpc.server import Abort
from tokenbook import tap

LOCATION = "projects/project-1/locations/us-central1"
MODELS = f"{LOCATION}/publishers/google/models"
IMAGE = {"inline_data": {"mime_type": "image/png", "data": b"\xff" * 1_000_000}}
REQUEST = {
    "model": f"{MODELS}/gemini-2.5-flash",
    "contents": [{"role": "user", "parts": [{"text": PROMPT}, IMAGE]}],
    "generation_config": {"thinking_config": {"thinking_budget": 512}},
    "labels": {"tenant": "acme"},
}
RESPONSE = GenerateContentResponse(
    model_version="gemini-2.5-flash",
    response_id="response-1",
    candidates=[
        {
            "content": {"parts": [{"text": "Paris"}]},
            "finish_reason": "STOP",
            "grounding_metadata": {"web_search_queries": ["capital of France"]},
        }
    ],
)
USAGE = UsageMetadata(
    {
        "prompt_token_count": 1000,
        "tool_use_prompt_token_count": 30,
        "cached_content_token_count": 600,
        "candidates_token_count": 50,
        "thoughts_token_count": 200,
        "total_token_count": 1280,
        "prompt_tokens_details": [{"modality": "AUDIO", "token_count": 100}],
        "traffic_type": "PROVISIONED_THROUGHPUT",
    },
)
RESPONSE._pb.usage_metadata.MergeFromString(UsageMetadata.serialize(USAGE))  # its own type has no tool tokens


@pytest.fixture
def run_scenario(server):
    tap.configure_gateways({server.address: "google"})

    def run(scenario, is_async=False, version="v1"):
        module = import_module(f"google.cloud.aiplatform_{version}.services.prediction_service")
        client_class = module.PredictionServiceAsyncClient if is_async else module.PredictionServiceClient
        transport_class = client_class.get_transport_class("grpc_asyncio" if is_async else "grpc")

        async def run_with_client(channel):
            return await resolve(scenario(client_class(transport=transport_class(channel=channel))))

        return run_with_channel(is_async, server.address, run_with_client)

    return run


@both_modes
@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_generate_content(is_async, version, run_scenario, server, events):
    server.set_responses(
        RESPONSE, [GenerateContentResponse(candidates=[{"content": {"parts": [{"text": "It"}]}}]), RESPONSE]
    )

    async def scenario(client):
        tokenbook.wrap(client, account="production")
        assert (await resolve(client.generate_content(REQUEST))).response_id == "response-1"
        assert len(await collect(await resolve(client.stream_generate_content(REQUEST)))) == 2

    run_scenario(scenario, is_async, version)
    assert [event.streamed for event in events] == [False, True]
    for event in events:
        assert_fields(event, provider="google", model="gemini-2.5-flash", operation="generate_content", status="ok")
        assert_fields(event, region="us-central1", effort="512", tenant="acme", account="production", usage_flag=None)
        assert_fields(event, billed_input_tokens=1030, billed_cache_read_tokens=600, billed_output_tokens=250)
        assert event.billed_units == {"input_audio_tokens": 100, "input_tool_tokens": 30, "web_searches": 1}
        assert event.service_tier == "PROVISIONED_THROUGHPUT"


@both_modes
def test_retries_share_a_call_id(is_async, run_scenario, server, events):
    server.set_responses(Abort(grpc.StatusCode.RESOURCE_EXHAUSTED), Abort(grpc.StatusCode.UNAVAILABLE), RESPONSE)
    policy = (retry.AsyncRetry if is_async else retry.Retry)(initial=0.001)

    async def scenario(client):
        for _ in range(2):
            await resolve(client.generate_content(REQUEST, retry=policy))

    run_scenario(scenario, is_async)
    assert [(event.attempt, event.status) for event in events] == [(1, "error"), (2, "error"), (3, "ok"), (1, "ok")]
    assert [event.call_id == events[0].call_id for event in events] == [True, True, True, False]
    assert 1000 < events[1].estimated_input_tokens < 1100  # the image counts as one attachment


@both_modes
def test_errors_and_refusals_keep_their_types(is_async, run_scenario, server, events):
    server.set_responses(Abort(grpc.StatusCode.PERMISSION_DENIED))

    async def scenario(client):
        with pytest.raises(exceptions.PermissionDenied):
            await resolve(client.generate_content(REQUEST))
        for method in (client.generate_content, client.stream_generate_content):
            with tokenbook.limit(input_tokens=10), pytest.raises(tokenbook.LimitExceeded):
                await resolve(method(REQUEST))

    run_scenario(scenario, is_async)
    assert [(event.status, event.http_status) for event in events] == [("error", 403), *[("refused", None)] * 2]


def test_embeddings(run_scenario, server, events):
    predictions = PredictResponse()
    for token_count in (7, 5):
        embedding = {"embeddings": {"values": [0.5] * 768, "statistics": {"token_count": token_count}}}
        predictions._pb.predictions.add().struct_value.update(embedding)
    server.set_responses(predictions, EmbedContentResponse(usage_metadata={"prompt_token_count": 9}))

    def scenario(client):
        client.predict(endpoint=f"{MODELS}/text-embedding-005", instances=[{"content": PROMPT}] * 2)
        client.embed_content(model=f"{MODELS}/gemini-embedding-2", content={"parts": [{"text": PROMPT}]})

    run_scenario(scenario)
    assert [(event.operation, event.model, event.billed_input_tokens, event.usage_state) for event in events] == [
        ("embeddings", "text-embedding-005", 12, "complete"),
        ("embeddings", "gemini-embedding-2", 9, "complete"),
    ]


def test_claude_through_raw_predict(run_scenario, server, events):
    message = {"type": "message", "model": "claude-sonnet-4-5", "usage": {"input_tokens": 12, "output_tokens": 1}}
    delta = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 30}}
    frames = [{"type": "message_start", "message": message}, delta, {"type": "message_stop"}]
    chunks = [
        HttpBody(content_type="text/event-stream", data=f"data: {json.dumps(frame)}\n\n".encode()) for frame in frames
    ]
    server.set_responses(
        HttpBody(content_type="application/json", data=json.dumps(message).encode()), chunks, chunks[:1]
    )
    arguments = {
        "endpoint": f"{LOCATION}/publishers/anthropic/models/claude-sonnet-4-5",
        "http_body": HttpBody(data=b"{}"),
    }

    def scenario(client):
        client.raw_predict(**arguments)
        for _ in range(2):
            list(client.stream_raw_predict(**arguments))
        client.raw_predict(endpoint=f"{LOCATION}/publishers/anthropic/models/count-tokens")

    run_scenario(scenario)
    assert [(event.operation, event.billed_output_tokens, event.usage_state) for event in events] == [
        ("messages", 1, "complete"),
        ("messages", 30, "complete"),
        ("messages", 1, "partial"),
    ]


@both_modes
def test_custom_endpoints_and_bidirectional_streams_are_flagged(is_async, run_scenario, server, events):
    server.set_responses(b"")
    request = {"endpoint": f"{LOCATION}/endpoints/123"}

    async def scenario(client):
        await resolve(client.predict(request))
        request_type = import_module("google.cloud.aiplatform_v1.types").StreamingPredictRequest
        await collect(await resolve(client.streaming_predict(iter([request_type(request)]))))

    run_scenario(scenario, is_async)
    assert [event.operation for event in events] == [
        "POST /PredictionService/Predict",
        "POST /PredictionService/StreamingPredict",
    ]
    for event in events:
        assert_fields(event, provider="google", status="ok", usage_flag="unknown_endpoint", usage_state="missing")


def test_unknown_method_keeps_its_usage(run_scenario, server, events):
    server.set_responses(RESPONSE)
    with grpc.insecure_channel(server.address) as channel:
        method = "/google.cloud.aiplatform.v1.PredictionService/GenerateMusic"
        channel.unary_unary(method, response_deserializer=GenerateContentResponse.deserialize)(b"")
    assert_fields(events[0], usage_flag="unknown_endpoint", usage_state="partial", billed_input_tokens=1030)
    assert events[0].model == "gemini-2.5-flash"


def test_creating_a_cache_is_flagged_and_reading_it_is_free(run_scenario, server, events):
    server.set_responses(CachedContent(name="cache-1", usage_metadata={"total_token_count": 5000}))
    with grpc.insecure_channel(server.address) as channel:
        client = GenAiCacheServiceClient(transport=GenAiCacheServiceClient.get_transport_class("grpc")(channel=channel))
        client.create_cached_content(parent=LOCATION, cached_content=CachedContent(model=REQUEST["model"]))
        client.get_cached_content(name="cache-1")
    (event,) = events
    assert_fields(
        event,
        operation="POST /GenAiCacheService/CreateCachedContent",
        usage_flag="unknown_endpoint",
        region="us-central1",
    )
