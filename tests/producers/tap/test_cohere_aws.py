import httpx
import pytest
from cohere.aws_client import AwsClient

from tests.producers.tap.sdks import API_KEY, PROMPT

TOKEN_COUNT_HEADERS = {"x-amzn-bedrock-input-token-count": "11", "x-amzn-bedrock-output-token-count": "7"}


@pytest.mark.parametrize(("service", "provider"), [("bedrock", "aws"), ("sagemaker", "sagemaker")])
def test_cohere_aws_clients_are_billed_by_aws(events, service, provider):
    client = AwsClient(service=service, aws_access_key=API_KEY, aws_secret_key=API_KEY, aws_region="eu-west-1")
    http_client = client._client_wrapper.httpx_client.httpx_client
    http_client._mounts = {}
    http_client._transport = httpx.MockTransport(
        lambda _: httpx.Response(200, json={"text": "Hi"}, headers=TOKEN_COUNT_HEADERS)
    )
    client.chat(model="cohere.command-r-v1:0", message=PROMPT)
    (event,) = events
    assert (event.provider, event.region, event.model) == (provider, "eu-west-1", "cohere.command-r-v1:0")
    assert (event.billed_input_tokens, event.billed_output_tokens) == (11, 7)
