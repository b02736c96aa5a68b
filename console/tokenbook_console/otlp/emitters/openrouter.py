"""The spans that OpenRouter's Broadcast sends. They name the model's vendor, but OpenRouter is the biller."""

from tokenbook_console.otlp.calls import Call
from tokenbook_console.otlp.wire import Span

_PREFIX = "trace.metadata.openrouter."


def is_broadcast_span(span: Span) -> bool:
    return any(name.startswith(_PREFIX) for name in span.attributes)


def update_call(call: Call, span: Span) -> None:
    """With the user's own key, the cost is only OpenRouter's fee."""
    call.set_provider("openrouter")
    if any("byok" in name and value not in (False, "false") for name, value in span.attributes.items()):
        call.cost = None
    else:
        call.is_billers_cost = True
