"""The models of a rules file, and of its stored JSON. They hold the variable names of secrets, never the values."""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from tokenbook_schemas.decimals import format_plain_decimal
from tokenbook_schemas.durations import format_duration, parse_duration
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.limits import AGENT_LABELS, ATTRIBUTION_FIELDS, MAX_KEY_CHARS, MAX_LABEL_CHARS

MAX_FILE_BYTES = 4 * 2**20
MAX_ENTRIES = 10_000
MAX_CHANNELS = 50
MAX_WINDOW = timedelta(days=92)
WILDCARD = "*"
RESERVED_PREFIX = "tokenbook-"

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
BudgetPeriod = Literal["day", "week", "month"]
SCOPE_KEYS = ("tenant", "feature", "user_id")
ChannelKind = Literal["webhook", "slack", "pagerduty", "alertmanager"]

# `tokenbook_ledger.alerts.measures` computes each of these measures.
SUM_MEASURES = (
    "billed_cost_usd",
    "estimated_cost_usd",
    "billed_tokens",
    "billed_input_tokens",
    "billed_output_tokens",
    "calls",
    "refused_calls",
)
SHARE_MEASURES = (
    *("error_rate", "cancelled_share", "cancelled_cost_share", "estimated_cancelled_cost_share", "cache_hit_rate"),
    *("unpriced_share", "untagged_share", "missing_usage_share"),
    *("system_share", "tools_share", "history_share", "chunk_share"),
)
LATENCY_MEASURES = ("latency_p50_ms", "latency_p95_ms", "latency_p99_ms", "ttft_p50_ms", "ttft_p95_ms", "ttft_p99_ms")
BASELINE_MEASURES = ("spend_vs_baseline", "no_data")
RUN_MEASURES = ("run_cost_usd", "run_calls")
EVENT_MEASURES = (*SUM_MEASURES, *SHARE_MEASURES, *LATENCY_MEASURES, *BASELINE_MEASURES, *RUN_MEASURES)
GAP_MEASURES = ("reconciliation_gap_usd", "reconciliation_gap_share")
PIPELINE_MEASURES = ("pipeline_lag_seconds", "dead_letters", "dropped_events", "offset_gaps")
MEASURES = (*EVENT_MEASURES, *GAP_MEASURES, *PIPELINE_MEASURES)

EVENT_FIELDS = (
    *ATTRIBUTION_FIELDS,
    *AGENT_LABELS,
    *("provider", "account", "model", "category", "operation", "requested_model", "service_tier", "speed", "region"),
    *("price_context", "effort", "status", "usage_state", "error_type"),
)
GAP_FIELDS = ("provider", "account", "day")
TAG_PREFIX = "tags."
FIELD_VALUES = frozendict(
    status=("ok", "error", "cancelled", "refused"), usage_state=("complete", "partial", "missing")
)
"""The values of the enumerated fields. A filter on another value is rejected, because it would match nothing."""


def _validate_duration(value: object) -> timedelta:
    if not isinstance(value, str):
        raise ValueError('write a duration with its unit, in quotes, such as "90s" or "15m"')
    duration = timedelta() if value.strip() in ("0", "0s", "0m") else parse_duration(value)
    if duration > MAX_WINDOW:
        raise ValueError(f"must be at most {format_duration(MAX_WINDOW)}")
    return duration


def _validate_measure(name: str) -> str:
    if name not in MEASURES:
        raise ValueError(f"{name!r} is not a measure. {format_choices_hint(name, MEASURES)}")
    return name


def _flatten_tag_filters(filters: object) -> object:
    """TOML parses an unquoted `tags.plan` key as a nested table."""
    if not isinstance(filters, dict) or not isinstance(tags := filters.get("tags"), dict):
        return filters
    field_filters = {key: value for key, value in filters.items() if key != "tags"}
    return field_filters | {TAG_PREFIX + key: value for key, value in tags.items()}


def _normalize_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def validate_http_url(url: str) -> str:
    """Raise `ValueError`. The message omits `url`, which may contain a secret."""
    is_visible_ascii = url.isascii() and url.isprintable() and " " not in url
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_visible_ascii:
            return url
    raise ValueError("must be an http(s):// URL without spaces")


def _validate_variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier() and name.isupper()):
        raise ValueError("must be the upper-case name of an environment variable, not its value")
    return name


_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
# Integer labels are stored as strings, so an integer filter value is converted too.
_INT_AS_STRING = BeforeValidator(lambda value: str(value) if type(value) is int else value)
# Equal amounts, such as 5e2 and 500.00, then have the same JSON.
_NORMALIZED = AfterValidator(lambda amount: Decimal(format_plain_decimal(amount)))

Name = Annotated[str, Field(pattern=r"^[\w][\w .:/-]{0,99}$")]
Duration = Annotated[timedelta, BeforeValidator(_validate_duration), PlainSerializer(format_duration, when_used="json")]
Amount = Annotated[Decimal, Field(ge=0, le=10**15, decimal_places=12)]
Percent = Annotated[int, Field(strict=True, ge=1, le=1000)]
FilterValue = Annotated[str, Field(max_length=MAX_LABEL_CHARS), _INT_AS_STRING]
ScopeValue = Annotated[FilterValue, Field(min_length=1)]
FilterValues = Annotated[tuple[FilterValue, ...], Field(min_length=1, max_length=1000), _AS_LIST]
Filters = Annotated[dict[str, FilterValues], Field(max_length=8), BeforeValidator(_flatten_tag_filters)]
Names = Annotated[tuple[str, ...], _AS_LIST]
CaseInsensitiveSeverity = Annotated[Severity, BeforeValidator(_normalize_case)]
EnvironmentVariableName = Annotated[str, AfterValidator(_validate_variable_name)]


class _NamedEntry(BaseModel):
    model_config = ConfigDict(
        defer_build=True, extra="forbid", frozen=True, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    name: Name


class Rule(_NamedEntry):
    description: Annotated[str, Field(max_length=1000)] = ""
    """Text that is added to each message, such as instructions or a link."""
    measure: Annotated[str, BeforeValidator(_normalize_case), AfterValidator(_validate_measure)]
    window: Duration | None = None
    baseline: Duration | None = None
    """The period before the window that `spend_vs_baseline` and `no_data` compare with."""
    where: Filters = {}
    unless: Filters = {}
    group_by: Annotated[Names, Field(max_length=4)] = ()
    above: dict[CaseInsensitiveSeverity, Amount] = {}
    below: dict[CaseInsensitiveSeverity, Amount] = {}
    severity: CaseInsensitiveSeverity = "warning"
    """The severity of `no_data`, and of a threshold that is a single number."""
    min_calls: Annotated[int, Field(ge=0, le=10**15)] = 0
    min_usd: Amount = Decimal(0)
    hold: Duration = timedelta()
    resolve_after: Duration = timedelta(minutes=1)
    channels: Names | None = None
    """The channels to notify. Default: all channels."""

    @property
    def group_keys(self) -> tuple[str, ...]:
        """`group_by`, and `trace_id` for a measure of one run."""
        needs_trace_id = self.measure in RUN_MEASURES and "trace_id" not in self.group_by
        return (*self.group_by, "trace_id") if needs_trace_id else self.group_by

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(sorted({*self.group_keys, *self.where, *self.unless}))

    @property
    def lookback(self) -> timedelta:
        """How far back an evaluation reads: `window` plus `baseline`."""
        return (self.window or timedelta()) + (self.baseline or timedelta())

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        with_defaults = dict(data)
        severity = _normalize_case(data.get("severity"))
        for side in ("above", "below"):
            if not isinstance(data.get(side, {}), dict):
                with_defaults[side] = {severity if severity in SEVERITIES else "warning": data[side]}
        if _normalize_case(data.get("measure")) in BASELINE_MEASURES:
            with_defaults.setdefault("baseline", "1d")
        return with_defaults

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._check_durations()
        self._check_fields()
        self._check_thresholds()
        return self

    def _check_durations(self) -> None:
        if self.measure in ("pipeline_lag_seconds", "dead_letters"):
            if self.window is not None:
                raise ValueError(f"window: {self.measure} is a current value and takes no window")
        elif not self.window:
            raise ValueError('window: this key is required, such as "5m"')
        elif self.measure in GAP_MEASURES and self.window < timedelta(days=2):
            raise ValueError('window: must be at least "2d", because bills are daily and arrive late')
        if self.measure not in BASELINE_MEASURES:
            if self.baseline is not None:
                raise ValueError(f"baseline: only {' and '.join(BASELINE_MEASURES)} take a baseline")
        elif not self.baseline or (self.window and self.baseline < self.window):
            raise ValueError("baseline: must be at least as long as the window")

    def _check_fields(self) -> None:
        uses_events = self.measure in EVENT_MEASURES
        fields = EVENT_FIELDS if uses_events else GAP_FIELDS if self.measure in GAP_MEASURES else ()
        for key in ("group_by", "where", "unless"):
            for name in getattr(self, key):
                if not fields:
                    raise ValueError(f"{key}: {self.measure} has no fields")
                is_tag = name.startswith(TAG_PREFIX) and 0 < len(name) - len(TAG_PREFIX) <= MAX_KEY_CHARS
                if uses_events and is_tag and name.removeprefix(TAG_PREFIX) in ATTRIBUTION_FIELDS:
                    raise ValueError(f"{key}: write {name.removeprefix(TAG_PREFIX)}, which is a field and not a tag")
                if name not in fields and not (uses_events and is_tag):
                    tag_hint = " A custom tag is tags.NAME." if uses_events else ""
                    raise ValueError(f"{key}: {name!r} is not a field. {format_choices_hint(name, fields)}{tag_hint}")
        if len(set(self.group_by)) < len(self.group_by):
            raise ValueError("group_by: a field is listed twice")
        for key in ("where", "unless"):
            for name, values in getattr(self, key).items():
                if WILDCARD in values:
                    raise ValueError(f"{key}: values are matched exactly. To evaluate each value, use group_by")
                if invalid_values := set(values) - set(FIELD_VALUES.get(name, values)):
                    hint = format_choices_hint(min(invalid_values), FIELD_VALUES[name])
                    raise ValueError(f"{key}: {name} is never {min(invalid_values)!r}. {hint}")
        if set(self.where.get("status", ())) == {"refused"} and self.measure != "refused_calls":
            raise ValueError(f"where: a refused call adds nothing to {self.measure}. Use the measure refused_calls")
        if not uses_events and (self.min_calls or self.min_usd) and (self.min_calls or not fields):
            raise ValueError(f"{'min_calls' if self.min_calls else 'min_usd'}: {self.measure} takes no such key")

    def _check_thresholds(self) -> None:
        key, levels = ("below", self.below) if self.below else ("above", self.above)
        if self.measure == "no_data":
            if levels:
                raise ValueError(f"{key}: no_data takes no threshold")
            return
        if bool(self.above) == bool(self.below):
            raise ValueError("above: set exactly one of `above` and `below`")
        if self.below and self.measure in RUN_MEASURES:
            raise ValueError(f"below: {self.measure} takes only `above`, because every run starts at zero")
        thresholds = [levels[severity] for severity in SEVERITIES if severity in levels]
        if thresholds != sorted(set(thresholds), reverse=bool(self.below)):
            raise ValueError(f"{key}: each higher severity needs a {'lower' if self.below else 'higher'} threshold")
        if self.below and not thresholds[-1]:
            raise ValueError("below: must be greater than 0, because no measure is negative")
        is_share = self.measure in SHARE_MEASURES or self.measure == "reconciliation_gap_share"
        if is_share and (max(thresholds) > 1 or (self.above and max(thresholds) == 1)):
            raise ValueError(f"{key}: {self.measure} ranges from 0 to 1. Write 0.05 for 5%")


class Budget(_NamedEntry):
    """Each of `SCOPE_KEYS` is one value, or `*` for every value. With none of them, it covers the whole ledger."""

    description: Annotated[str, Field(max_length=1000)] = ""
    tenant: ScopeValue | None = None
    feature: ScopeValue | None = None
    user_id: ScopeValue | None = None
    period: Annotated[BudgetPeriod, BeforeValidator(_normalize_case)]
    billing_day: Annotated[int, Field(strict=True, ge=1, le=31)] = 1
    """The day on which a month starts. A shorter month starts on its last day."""
    limit_usd: Annotated[Amount, Field(gt=0), _NORMALIZED]
    thresholds: Annotated[tuple[Percent, ...], Field(max_length=10), _AS_LIST] = (50, 80, 100)
    """Percentages of `limit_usd`."""
    count_estimates: bool = True
    """Also count the estimated cost of unreported usage, such as a cancelled stream's, and `unpriced_call_usd`."""
    unpriced_call_usd: Annotated[Amount, Field(le=1000), _NORMALIZED] = Decimal("0.01")
    """What a call counts if it has no price, or has neither usage nor an estimated cost."""
    channels: Annotated[Names, Field(max_length=MAX_CHANNELS)] | None = None

    @property
    def scope(self) -> dict[str, str]:
        return {key: value for key in SCOPE_KEYS if (value := getattr(self, key))}

    @model_validator(mode="after")
    def _check_billing_day(self) -> Self:
        if self.billing_day != 1 and self.period != "month":
            raise ValueError(f'billing_day: only a budget with period "month" takes this key, not "{self.period}"')
        return self


class Channel(_NamedEntry):
    kind: Annotated[ChannelKind, BeforeValidator(_normalize_case)]
    url: Annotated[str, AfterValidator(validate_http_url)] | None = None
    url_env: EnvironmentVariableName | None = None
    secret_env: EnvironmentVariableName | None = None
    """A webhook's signing secret, PagerDuty's routing key, or a bearer token for Alertmanager."""
    min_severity: CaseInsensitiveSeverity = "info"

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.url and (self.kind == "slack" or "@" in urlsplit(self.url).netloc or urlsplit(self.url).query):
            raise ValueError("url: this URL is a secret. Put it in an environment variable, and name that in url_env")
        if self.url and self.url_env:
            raise ValueError("url: set only one of `url` and `url_env`")
        if not (self.url or self.url_env or self.kind == "pagerduty"):
            raise ValueError("url_env: this key is required" + ("" if self.kind == "slack" else ", or `url`"))
        if not self.secret_env and self.kind in ("webhook", "pagerduty"):
            raise ValueError("secret_env: this key is required")
        if self.secret_env and self.kind == "slack":
            raise ValueError("secret_env: Slack takes no such key, because its URL is the secret")
        return self


class RuleSet(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid", frozen=True, hide_input_in_errors=True)

    rule: Annotated[tuple[Rule, ...], Field(max_length=MAX_ENTRIES)] = ()
    budget: Annotated[tuple[Budget, ...], Field(max_length=MAX_ENTRIES)] = ()
    channel: Annotated[tuple[Channel, ...], Field(max_length=MAX_CHANNELS)] = ()
