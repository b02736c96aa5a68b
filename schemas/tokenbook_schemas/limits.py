"""Names and limits that producers and the worker must agree on. Imports nothing."""

SCHEMA_VERSION = 1
DEFAULT_TOPIC = "tokenbook.usage"
SEND_INTERVAL_SECONDS = 0.7
"""Producers send at its multiples in Unix time, and a worker reads just after them, so their delays do not add up."""

ATTRIBUTION_FIELDS = (
    "tenant",
    "feature",
    "workflow",
    "step",
    "trace_id",
    "user_id",
    "prompt_version",
    "index_version",
    "service",
    "environment",
)
AGENT_LABELS = ("agent", "tool", "session_id", "call_path")
"""Labels that an event carries in its `tags`."""
TOKEN_COUNTERS = (
    "billed_input_tokens",
    "billed_cache_read_tokens",
    "billed_cache_write_tokens",
    "billed_output_tokens",
    "billed_reasoning_tokens",
)

MAX_CARD_BYTES = 2 * 1024 * 1024
MAX_RECORD_BYTES = 512 * 1024
MAX_LABEL_CHARS = 512
MAX_KEY_CHARS = 128
MAX_DETAIL_CHARS = 8192
MAX_TAGS = 64
MAX_UNITS = 64
MAX_COUNT = 10**12
MAX_COST_USD = 10**9
MAX_DURATION_MS = 10**10

SNAPSHOT_PREFIX = "snapshot:"  # starts the `call_id` of a job's result that a higher revision supersedes

# A subscription is not in the API's bill and has no list prices, so it is a provider of its own.
SUBSCRIPTION_SUFFIX = "-subscription"

# Tags of an agent's call that follows a tool call with the same arguments as an earlier one in its run.
REPEATED_TOOL_TAG = "repeated_tool"  # the tool's name
TOOL_REPEATS_TAG = "tool_repeats"  # how many times the run has made that tool call, from 2

# Tags of a proxy's events, which deduplication reads.
VIA_TAG = "via"
VIA_GATEWAY = "gateway"  # it forwards the provider's request id unchanged
VIA_LITELLM = "litellm"
PROXY_KINDS = (VIA_GATEWAY, VIA_LITELLM, "proxy")  # the values of `VIA_TAG` that identify a proxy
PROXY_REQUEST_ID_TAG = "proxy_request_id"  # the request id that the proxy gave its caller, if not the provider's

# A call that a budget or limit stopped before it was sent.
STATUS_REFUSED = "refused"
REFUSED_BY_TAG = "refused_by"  # the name of the budget or limit
OMITTED_REFUSALS_TAG = "omitted_refusals"  # how many similar refusals before this one have no event

# The worker treats two values of `error_type` specially.
ERROR_NOT_SENT = "not_sent"  # the request was never sent, so it cannot have been billed
ERROR_PROCESS_DIED = "process_died"  # a placeholder for an unfinished call; any other record of the event replaces it

# The pricer treats two values of `usage_flag` specially.
FLAG_UNKNOWN_ENDPOINT = "unknown_endpoint"  # no dialect reads the endpoint, which `operation` names
FLAG_UNKNOWN_FIELD = "unknown_field"  # set at ingestion, and followed by a colon and the names of the fields

UNKNOWN_UNIT_PREFIX = "unknown."  # in `billed_units`, followed by the path of a usage field that no dialect knows
CONTEXT_COST_SOURCE = "cost_source"  # in `price_context`: a gateway that is not the biller set `reported_cost_usd`
CONTEXT_COMPLETION_WINDOW = "completion_window"
UNKNOWN_WINDOW = f"{CONTEXT_COMPLETION_WINDOW}=unknown"  # of a fetched result, until it is linked to its submission
CONTEXT_RESULT_REGION = "result_region"  # of a submission: the `region` of each result that has none
