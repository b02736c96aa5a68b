"""Kafka client settings for Amazon MSK and Azure Event Hubs, shared by the producer and the server."""

import os
import re
import time
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

_MSK_MECHANISM = "AWS_MSK_IAM"
_MECHANISM_KEYS = ("sasl.mechanism", "sasl.mechanisms")
_TOKEN_REUSE_SECONDS = 1.0
_MSK_REGION = r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com"
_EVENT_HUBS_HOST = r"\.servicebus\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net)\b"
# Event Hubs accepts no compression in its Standard tier, and only gzip above. It closes a connection idle for 240 s.
_EVENT_HUBS_DEFAULTS = frozendict(
    {
        "compression.type": "none",
        "heartbeat.interval.ms": 3000,
        "metadata.max.age.ms": 180_000,
        "session.timeout.ms": 30_000,
    }
)


def apply_provider_settings(connection: Mapping[str, Any]) -> dict[str, Any]:
    """Return librdkafka settings for `connection`. Raises `ValueError` if MSK IAM lacks its signer or region."""
    settings = dict(connection)
    servers = settings["bootstrap.servers"].lower()
    if re.search(_EVENT_HUBS_HOST, servers):
        settings = {**_EVENT_HUBS_DEFAULTS, **settings}
    if any(settings.get(key, "").upper() == _MSK_MECHANISM for key in _MECHANISM_KEYS):
        if not find_spec("aws_msk_iam_sasl_signer"):
            raise ValueError(f"sasl.mechanism {_MSK_MECHANISM} needs the extra tokenbook[msk]")
        settings = {"security.protocol": "SASL_SSL", **settings, **dict.fromkeys(_MECHANISM_KEYS, "OAUTHBEARER")}
        settings["oauth_cb"] = MskTokenProvider(_get_msk_region(servers))
    return settings


def _get_msk_region(servers: str) -> str:
    match = re.search(_MSK_REGION, servers)
    if region := match[1] if match else os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        return region
    raise ValueError(f"sasl.mechanism {_MSK_MECHANISM} needs AWS_REGION, since the broker's host name has no region")


class MskTokenProvider:
    """librdkafka's `oauth_cb`, which runs on its background thread. It signs with the default AWS credential chain.

    If the first call fails, a client's constructor hides the cause and blocks for 10 s. So call it once just before:
    that raises the cause, or leaves a token for the constructor.
    """

    def __init__(self, region: str) -> None:
        self.region = region
        self._token = ("", 0.0)
        self._reuse_until = 0.0

    def load_signer(self) -> Any:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

        return MSKAuthTokenProvider

    def __call__(self, _oauth_config: str | None) -> tuple[str, float]:
        """Return a token and its expiry in Unix seconds, or raise `KafkaException`."""
        # Not `lazy`: that would resolve at the first failure, possibly while the shipper holds the fork lock.
        from confluent_kafka import KafkaError, KafkaException

        if time.monotonic() >= self._reuse_until:
            try:
                token, expires_at_ms = self.load_signer().generate_auth_token(self.region)
            except Exception as error:
                # Without credentials, the signer reads an attribute of None.
                cause = "no AWS credentials were found" if isinstance(error, AttributeError) else error
                reason = f"cannot sign a token for {_MSK_MECHANISM}: {cause}"
                raise KafkaException(KafkaError(KafkaError._AUTHENTICATION, reason)) from None
            self._token, self._reuse_until = (token, expires_at_ms / 1000), time.monotonic() + _TOKEN_REUSE_SECONDS
        return self._token
