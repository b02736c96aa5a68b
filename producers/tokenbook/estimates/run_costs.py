"""What a finished call adds to the spend of a run. Unreported usage is estimated, so that it is never free."""

from collections.abc import Iterator
from decimal import Decimal

from tokenbook.dialects.values import EventFields
from tokenbook.estimates.preflight import Pricer, compute_price, measure_request, parse_usd
from tokenbook_schemas.limits import ERROR_NOT_SENT, SNAPSHOT_PREFIX, TOKEN_COUNTERS

ASSUMED_OUTPUT_TOKENS = 4096
"""For a call without final usage. The provider may bill reasoning tokens and text that the client never received."""
_OPERATIONS_WITHOUT_OUTPUT = ("embeddings", "rerank")


def iter_costs(events: list[EventFields], body: bytes, pricer: Pricer) -> Iterator[tuple[EventFields, Decimal | None]]:
    """Yield each billable event of one attempt with its cost, which is None if unpriced. `body` is the request."""
    # Other calls may report the same container.
    events = [event for event in events if not event.get("call_id", "").startswith(SNAPSHOT_PREFIX)]
    # A job's usage is reported later, unless the response that submits it also has its result.
    results = [event for event in events if event.get("job_role") != "submission"]
    for event in results or events[:1]:
        if "reported_cost_usd" in event:
            yield event, Decimal(event["reported_cost_usd"])
        elif results and event.get("usage_state") == "complete":
            if event.get("billed_units") or any(map(event.get, TOKEN_COUNTERS)):
                yield event, _compute_cost(event, pricer)
        elif event.get("http_status", 0) < 300 and event.get("error_type") != ERROR_NOT_SENT:
            yield event, _compute_cost(_estimate_usage(event, b"" if event.get("part") else body), pricer)


def _estimate_usage(event: EventFields, body: bytes) -> EventFields:
    size = measure_request(body, event["model"])
    output_tokens = event.get("billed_output_tokens", 0) + event.get("estimated_output_tokens", 0)
    if event.get("operation") not in _OPERATIONS_WITHOUT_OUTPUT:
        assumed_tokens = min(size.output_cap or ASSUMED_OUTPUT_TOKENS, ASSUMED_OUTPUT_TOKENS)
        output_tokens = max(output_tokens, assumed_tokens * size.completion_count)
    input_tokens = event.get("billed_input_tokens") or size.input_tokens
    return {**size.pricing_options, **event, "billed_input_tokens": input_tokens, "billed_output_tokens": output_tokens}


def _compute_cost(usage: EventFields, pricer: Pricer) -> Decimal | None:
    cost_usd = compute_price({"billed_input_tokens": 0, "billed_output_tokens": 0, **usage}, pricer).cost_usd
    return None if cost_usd is None else parse_usd("the pricer's cost", cost_usd)
