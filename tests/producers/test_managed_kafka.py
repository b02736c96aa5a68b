import sys

import pytest

from tokenbook.settings import build_kafka_config, build_producer_config

MSK_IAM = {"sasl.mechanism": "aws_msk_iam"}


@pytest.fixture(autouse=True)
def _unset_aws_region(monkeypatch):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("servers", "options", "compression"),
    [
        ("broker:9092", {}, "lz4"),
        ("Example.ServiceBus.windows.net:9093", {}, "none"),
        ("example.servicebus.windows.net:9093", {"compression.type": "gzip"}, "gzip"),
    ],
)
def test_event_hubs_gets_no_compression_by_default(servers, options, compression):
    assert build_producer_config(build_kafka_config(servers, options))["compression.type"] == compression


@pytest.mark.parametrize(
    "host",
    ["b-1.example.abc123.c2.kafka.eu-west-1.amazonaws.com", "boot-abc.c1.kafka-serverless.eu-west-1.amazonaws.com"],
)
def test_the_msk_region_comes_from_the_host_before_the_environment(host, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    assert build_kafka_config(f"{host}:9098", MSK_IAM)["oauth_cb"].region == "eu-west-1"


def test_msk_iam_without_a_region_or_the_signer_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="AWS_REGION"):
        build_kafka_config("broker:9098", MSK_IAM)
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    with pytest.raises(ValueError, match=r"tokenbook\[msk\]"):
        build_kafka_config("broker:9098", MSK_IAM)
