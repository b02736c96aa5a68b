import csv

import pytest

from tests.support.prerequisites import require_shared_file
from tokenbook_ledger.billing.bills.formats.aws import parse_bedrock_meter
from tokenbook_ledger.billing.bills.formats.azure import parse_azure_meter
from tokenbook_ledger.billing.bills.formats.meters import parse_meter
from tokenbook_ledger.billing.reconciliation.model_names import build_model_key


def parse_cloud_meter(cloud, name):
    if cloud == "aws":
        return parse_bedrock_meter("Amazon Bedrock", name, None, "")
    return parse_azure_meter(name, None, "") if cloud == "azure" else parse_meter(name)


@pytest.mark.parametrize(
    ("cloud", "name", "model", "token_class", "tier"),
    [
        ("azure", "5.6 terra LongCo Cd Wr PP DZ 1M Tokens", "gpt-5.6-terra", "cache_write", "priority"),
        ("azure", "5.4 ShortCo Batch Opt NewScope 1M Tokens", "gpt-5.4", "output", "batch"),
        ("azure", "gpt-image-1-inp-cached-img-glbl Tokens", "gpt-image-1", "cache_read", ""),
        ("azure", "gpt-4o-aud-1217-txt Outp glbl Tokens", "gpt-4o-audio-preview-2024-12-17", "output", ""),
        ("azure", "gpt-4o-rt-aud-1217 Inp glbl Tokens", "gpt-4o-realtime-preview", "input", ""),
        ("azure", "gpt-4o-mini-transcribe-aud-inp-glbl Tokens", "gpt-4o-mini-transcribe", "input", ""),
        ("aws", "EUC1-deepseek.v3.2-mantle-input-tokens-flex", "deepseek.v3.2", "input", "flex"),
        ("aws", "USE1-Kimi-K2-Thinking-output-tokens", "moonshot.kimi-k2-thinking", "output", ""),
        ("aws", "USE1-NovaPro-output-tokens-latency-optimized", "us.amazon.nova-pro-v1:0", "output", ""),
        ("aws", "USE1-Nova2.0Omni-input-audio-token-count", "amazon.nova-2-omni-v1:0", "input", ""),
        ("google", "Gemini 3.1 Flash Image Text Input - Predictions", "gemini-3.1-flash-image", "input", ""),
        ("google", "Gemini 3.1 Flash Image Output - Predictions", "gemini-3.1-flash-image", "output", ""),
        ("google", "Gemini 2.5 Flash Image Input - Predictions", "gemini-2.5-flash", "input", ""),
        ("google", "Generate content input token count gemini 3 flash image", "gemini-3-flash", "input", ""),
        ("google", "Generate content input token count gemini 2.5 pro short output", "gemini-2.5-pro", "input", ""),
        ("google", "Gemini 2.5 Flash Non-Thinking Audio Input - Batch", "gemini-2.5-flash", "input", "batch"),
        (
            "google",
            "BatchEmbedContent input token count for gemini-embedding-001",
            "gemini-embedding",
            "input",
            "batch",
        ),
    ],
)
def test_token_meters(cloud, name, model, token_class, tier):
    meter = parse_cloud_meter(cloud, name)
    assert (build_model_key(meter.model), meter.token_class, meter.tier) == (build_model_key(model), token_class, tier)


@pytest.mark.parametrize(
    ("cloud", "name", "expected"),
    [
        ("azure", "Code-Interpreter-global Session", "code_execution"),
        ("azure", "file-search-tool-calls-glbl Calls", "file_search"),
        ("azure", "Assistants-File Search-glbl GB", "fee"),
        ("azure", "gpt-4o-0806-FT-Hstng-glbl Unit", "fee"),
        ("azure", "gpt-4o-0806-FT-Trng-glbl tkn Tokens", "fee"),
        ("azure", "Web Grounding Calls", "web_search"),
        ("aws", "USE1-Nova2.0Lite-nova-grounding", "web_search"),
        ("aws", "USE1-Guardrail-ContextualGroundingPolicyUnitsConsumed", "guardrails"),
        ("google", "Generate content search query gemini 3 paid one", "web_search"),
        ("google", "Grounding with Google Maps on Gemini 3", "maps_search"),
    ],
)
def test_tool_and_fee_meters(cloud, name, expected):
    meter = parse_cloud_meter(cloud, name)
    assert (meter.token_class, meter.model) == (expected, name if expected == "fee" else "")


def test_published_meter_names_pair_with_their_models():
    with open(require_shared_file("cases/meter_names.csv"), encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    keys = {row["meter"]: build_model_key(parse_cloud_meter(row["cloud"], row["meter"]).model) for row in rows}
    assert keys == {row["meter"]: build_model_key(row["ledger_model"]) for row in rows}
