"""The spans of Anthropic's own SDKs. They omit the speed, the region, searches, advisors and compactions."""

from tokenbook_console.otlp import calls
from tokenbook_console.otlp.calls import Call
from tokenbook_console.otlp.wire import Span

SCOPE_PREFIX = "com.anthropic.sdk."


def update_call(call: Call, span: Span) -> None:
    call.unknown_dimensions.update((calls.SERVICE_TIER, calls.HOSTED_TOOLS))
    if call.event["provider"] == "anthropic":
        call.unknown_dimensions.add(calls.INFERENCE_GEO)
