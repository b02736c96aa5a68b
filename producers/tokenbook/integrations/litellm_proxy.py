"""A callback for LiteLLM's proxy that labels its upstream calls with the team, key and end user of each request.

LiteLLM sends some requests from Rust, where the tap cannot see them. The callback records them with missing usage.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from tokenbook import faults, manual
from tokenbook.dialects.gateways import hash_litellm_key
from tokenbook.integrations.request_labels import create_request_scope
from tokenbook_schemas.limits import FLAG_UNKNOWN_ENDPOINT, PROXY_REQUEST_ID_TAG, VIA_LITELLM, VIA_TAG

# Imported by name, so that mypy does not analyze all of LiteLLM.
_custom_logger = import_module("litellm.integrations.custom_logger")

_PROVIDER_IDS = frozendict(bedrock="aws", azure_ai="azure", vertex_ai="google")


class LabelCallback(_custom_logger.CustomLogger):  # type: ignore[misc, name-defined]
    def get_labels(self, key: Any, data: Mapping[str, Any]) -> dict[str, object]:
        """Override this to change the labels. `key` is LiteLLM's `UserAPIKeyAuth`, and `data` is the request."""
        team = key.team_alias or key.team_id
        key_name = key.key_alias or (key.api_key and hash_litellm_key(key.api_key))
        return {"tenant": team, "team": team, "key": key_name, "user_id": key.end_user_id}

    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: Any
    ) -> None:
        """The proxy awaits this in the request's task, and the labels last until that task ends."""
        call_id = getattr(data.get("litellm_logging_obj"), "litellm_call_id", None) or data.get("litellm_call_id")
        tags = {VIA_TAG: VIA_LITELLM, PROXY_REQUEST_ID_TAG: call_id}
        create_request_scope(self, tags, lambda key: self.get_labels(key, data), user_api_key_dict).__enter__()

    async def async_post_call_success_deployment_hook(
        self, request_data: dict[str, Any], response: Any, call_type: Any
    ) -> None:
        try:
            _record_untapped_call(request_data, _get_call_name(call_type))
        except Exception:
            faults.report_exception("the LiteLLM callback")


def _record_untapped_call(request: Mapping[str, Any], call_name: str) -> None:
    prefix, _, model = str(request.get("model")).partition("/")
    provider = request.get("custom_llm_provider") or prefix
    if call_name == "aocr" or (call_name, provider) == ("atranscription", "bedrock"):
        fields: dict[str, Any] = {"operation": call_name.removeprefix("a"), "usage_flag": FLAG_UNKNOWN_ENDPOINT}
        manual.record(_PROVIDER_IDS.get(provider, provider), model=model or prefix, usage_state="missing", **fields)


def _get_call_name(call_type: Any) -> str:
    return str(getattr(call_type, "value", call_type))


callback = LabelCallback()
