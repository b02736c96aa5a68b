"""`Call`, which collects the event fields of one model call and the price dimensions that its record lacks."""

from dataclasses import dataclass, field

from tokenbook.dialects import gateways, jobs
from tokenbook.dialects.base import ResponseState
from tokenbook.dialects.providers.anthropic_usage import add_refusal
from tokenbook.dialects.usage import add_price_context, build_part_fields, merge_fields
from tokenbook.dialects.values import EventFields, Json, as_dict
from tokenbook_console.otlp import billers
from tokenbook_console.otlp.attributes import get_string, is_true
from tokenbook_console.otlp.wire import Attributes
from tokenbook_schemas.limits import FLAG_UNKNOWN_ENDPOINT, SUBSCRIPTION_SUFFIX, TOKEN_COUNTERS

# A dimension that a record lacks is stored in `price_context` as `NAME=unknown`, which flags the price.
SERVICE_TIER = "service_tier"
INFERENCE_GEO = "inference_geo"
CACHE_LIFETIME = "cache_lifetime"
HOSTED_TOOLS = "hosted_tools"
MODALITIES = "modalities"
USAGE_SOURCE = "usage_source"
BILLER = "biller"
REGION = "region"
UNKNOWN = "unknown"

# The user's attribute that states a dimension.
_DECLARING_ATTRIBUTES = frozendict(
    {
        SERVICE_TIER: "tokenbook.service_tier",
        INFERENCE_GEO: "tokenbook.region",
        REGION: "tokenbook.region",
        BILLER: "tokenbook.provider",
    }
)
_USAGE_FIELDS = (*TOKEN_COUNTERS, "billed_units", "usage_state", "usage_flag", "raw_usage")


@dataclass(slots=True)
class Call:
    event: EventFields
    attributes: Attributes
    """Those of the record and its resource."""
    parts: list[EventFields] = field(default_factory=list)
    unknown_dimensions: set[str] = field(default_factory=set)
    cost: object = None
    """In dollars. It is the emitter's own calculation, unless `is_billers_cost` is set."""
    is_billers_cost: bool = False
    cost_covers_lifetimes: bool = False
    """The emitter calculated `cost` with cache lifetimes that the record omits."""

    def set_provider(self, provider: str) -> None:
        self.event["provider"] = billers.get_declared_provider(self.attributes) or provider

    def replace_usage(self, usage: EventFields) -> None:
        for name in _USAGE_FIELDS:
            self.event.pop(name, None)
        merge_fields(self.event, usage)

    def create_response_state(self) -> ResponseState:
        return ResponseState(self.event["provider"], {}, model=self.event["model"])

    def apply_response_state(self, state: ResponseState) -> bool:
        """Use the result of a dialect that parsed the provider's own usage object. Return false if it has no usage."""
        if not state.usage or "billed_input_tokens" not in state.usage:
            return False
        self.replace_usage(state.usage | state.get_response_fields())
        self.parts = list(state.parts)
        return True

    def mark_unknown_endpoint(self) -> None:
        self.event["usage_flag"] = FLAG_UNKNOWN_ENDPOINT
        if self._has_usage():
            self.event["usage_state"] = "partial"

    def mark_cache_hit(self) -> None:
        self.replace_usage({})
        self.event.pop("reported_cost_usd", None)
        self.event.pop("price_context", None)
        gateways.mark_cache_hit(self.event)
        self.parts, self.unknown_dimensions, self.cost = [], set(), None

    def build_events(self) -> list[EventFields]:
        """Return the call's event, followed by one event for each separately billed part."""
        event = self.event
        for name in ("service_tier", "region"):
            event[name] = event.get(name) or get_string(self.attributes, f"tokenbook.{name}")
        # The emitter's cost and the dimensions describe the API's price, which a subscription does not pay.
        if not event["provider"].endswith(SUBSCRIPTION_SUFFIX):
            self._add_cost()
            self._add_unknown_dimensions()
        event = {name: value for name, value in event.items() if value is not None}
        excluded = (*_USAGE_FIELDS, "reported_cost_usd", "latency_ms", "ttft_ms")
        shared = {name: value for name, value in event.items() if name not in excluded} if self.parts else {}
        return [event, *(_build_part(shared, usage, part) for part, usage in enumerate(self.parts, 1))]

    def _has_usage(self) -> bool:
        return any(name in self.event for name in ("billed_input_tokens", "billed_units", "reported_cost_usd"))

    def _add_cost(self) -> None:
        """A cost includes the parts. Without token counts, only the biller's cost makes the usage complete."""
        has_counts = "billed_input_tokens" in self.event
        if self.is_billers_cost:
            gateways.add_cost(self.event, self.cost, is_biller=True)
            if "reported_cost_usd" in self.event:
                self.parts = []
        elif not self.parts and (has_counts or self.event["status"] == "ok"):
            cost = round(self.cost, 12) if isinstance(self.cost, float) else self.cost
            gateways.add_cost(self.event, cost, is_biller=False)
            if not has_counts and "reported_cost_usd" in self.event:
                self.event["usage_state"] = "partial"

    def _add_unknown_dimensions(self) -> None:
        if not self._has_usage():
            return
        if "claude" in self.event["model"].lower():
            self._add_claude_dimensions()
        if is_true(self.attributes, "tokenbook.no_hosted_tools"):
            self.unknown_dimensions.discard(HOSTED_TOOLS)
        for dimension in self.unknown_dimensions:
            if not get_string(self.attributes, _DECLARING_ATTRIBUTES.get(dimension, "")):
                add_price_context(self.event, dimension, UNKNOWN)

    def _add_claude_dimensions(self) -> None:
        """Claude's cache writes have two prices, and its refusals before any output may be free."""
        event = self.event
        units: Json = as_dict(event.get("billed_units"))
        known_writes = units.get("cache_write_5m_tokens", 0) + units.get("cache_write_1h_tokens", 0)
        is_covered = self.cost_covers_lifetimes and "reported_cost_usd" in event
        if event.get("billed_cache_write_tokens", 0) > known_writes and not is_covered:
            self.unknown_dimensions.add(CACHE_LIFETIME)
        if event["status"] == "ok" and event.get("billed_input_tokens") and not event["billed_output_tokens"]:
            category = get_string(self.attributes, "anthropic.message.stop_details.category")
            add_refusal(event, {"category": category} if category else None)


def _build_part(shared: EventFields, usage: EventFields, part: int) -> EventFields:
    ids = {"event_id": jobs.derive_event_id(shared["event_id"], part)} if "event_id" in shared else {}
    return build_part_fields(shared, {**usage, **ids, "part": part})
