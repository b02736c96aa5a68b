"""Alerts, their deliveries and backtests, as the API returns them."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from tokenbook_ledger.results import ExactDecimal, ResultModel, Timestamp
from tokenbook_schemas.rules import Budget, ChannelKind, Rule, Severity

type DeliveryStatus = Literal["sent", "pending", "failed"]


# The next four models are also part of a stored `Alert`, to which a later release may have added keys.
class AlertDriver(ResultModel, extra="ignore"):
    name: str
    value: ExactDecimal
    previous: ExactDecimal
    is_partial: bool = False
    """`value` is a cost, and some of its calls lack a price or complete usage."""
    previous_is_partial: bool = False
    """The same for `previous`."""


class AlertDrivers(ResultModel, extra="ignore"):
    """The label values whose `quantity` changed most in the last `window`, compared with the window before it."""

    quantity: str
    window: str
    top: dict[str, list[AlertDriver]]
    """By field: `tenant`, `feature` and `prompt_version`."""
    shorter_windows: dict[str, str] = Field(default_factory=dict)
    """The window of each field that was ranked over less than `window`."""
    is_budget_period: bool = False
    """`window` names a budget's period, and the label values are ranked by their spend in it, not by its change."""


class AlertSelection(ResultModel, extra="ignore"):
    """The calls that a value measures: those in the window that match `where` and `group`, and no field of `unless`."""

    start: Timestamp = Field(validation_alias="from", serialization_alias="from")
    end: Timestamp = Field(validation_alias="to", serialization_alias="to")
    where: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    unless: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    group: dict[str, str] = Field(default_factory=dict)
    """The values of the rule's `group_by`, or of a budget's wildcards. With `more_groups`, those of the worst group."""

    @property
    def accepted_values(self) -> dict[str, tuple[str, ...]]:
        return self.where | {name: (value,) for name, value in self.group.items()}

    def replace_window(self, start: datetime, end: datetime) -> Self:
        return self.model_copy(update={"start": start, "end": end})


class LateBreach(ResultModel, extra="ignore"):
    """When the breach of a late alert happened. For a budget, both pairs are the bounds of its period."""

    window_start: Timestamp
    window_end: Timestamp
    """The window that the alert's `value` and `drivers` describe. Its value is the furthest past the threshold."""
    breach_start: Timestamp
    breach_end: Timestamp
    """The ends of the first and the last window that were past a threshold."""


class AlertChange(ResultModel):
    """One state change of one alert."""

    id: str = ""
    """Identifies this change, and is the same in every delivery attempt. Empty in a backtest."""
    alert_id: str
    """Identifies the rule and group. It is the same in every state, and when the alert fires again."""
    state: Literal["firing", "escalated", "acknowledged", "resolved"]
    kind: Literal["rule", "budget", "test"]
    rule: str
    labels: dict[str, str] = Field(default_factory=dict)
    severity: Severity
    measure: str = ""
    value: ExactDecimal | None = None
    threshold: ExactDecimal | None = None
    window: str | None = None
    more_groups: int = 0
    """Above 0 only in the alert that reports the groups beyond a rule's alert limit."""
    summary: str
    description: str = ""
    drivers: AlertDrivers | None = None
    late: LateBreach | None = None
    """Set if the alert is about past windows, which were not evaluated on time."""
    selection: AlertSelection | None = None
    """The calls behind `value`. Null for a measure of the pipeline, and if the rule's filters do not fit in a URL."""
    silence_id: str = ""
    """The silence that suppressed this change from the channels."""
    is_repeat: bool = False
    """An acknowledgement, or the end of one or of a silence, caused this change. `value` is that of the last breach."""
    note: str = ""
    """Describes the cause of a repeat."""
    started_at: Timestamp
    at: Timestamp

    def list_user_ids(self) -> list[str]:
        """Return the ids in the labels and the selection, which an erasure replaces."""
        filters = (self.selection.accepted_values, self.selection.unless) if self.selection else ()
        label_ids = [self.labels["user_id"]] if "user_id" in self.labels else []
        return label_ids + [user_id for values in filters for user_id in values.get("user_id", ())]


class Silence(ResultModel):
    """A silence, or the acknowledgement of one alert."""

    id: str
    kind: Literal["silence", "acknowledgement"]
    rule: str
    """The name of a rule or budget. Empty in a silence of all of them."""
    labels: dict[str, str]
    """A silence matches the alerts that have all these labels."""
    level_key: str
    """Identifies the alert of an acknowledgement, from its firing and at one level. Empty in a silence."""
    at: Timestamp
    expires_at: Timestamp
    actor: str
    """The name of the token."""
    reason: str


class SilenceRecord(Silence):
    action: Literal["create", "end"]
    """With `end`, the time, actor and reason are those of the end."""


class SilenceList(ResultModel):
    rows: list[Silence]
    """Those in effect, by descending expiry."""


class SilenceHistory(ResultModel):
    rows: list[SilenceRecord]
    """Newest first."""


class AlertReading(ResultModel):
    """The value of an alert's measure when the request was made."""

    value: ExactDecimal | None
    """Null if the window has no data to measure."""
    is_partial: bool
    """Usage that the measure needs is unknown or not stored. A sum is then a lower bound, and a ratio is uncertain."""
    selection: AlertSelection | None


class ActiveAlert(AlertChange):
    current: AlertReading | None
    """Null for an alert on past windows or on several groups, and if the measurement failed or exceeded a limit."""
    silence: Silence | None
    acknowledgement: Silence | None


class AlertDelivery(ResultModel):
    channel: str
    status: DeliveryStatus
    attempts: int
    detail: str
    """The HTTP status or the error of the last attempt."""


class AlertHistoryRow(AlertChange):
    deliveries: list[AlertDelivery]


class AlertHistory(ResultModel):
    rows: list[AlertHistoryRow]
    """Newest first."""


class AlertChannelStatus(ResultModel):
    name: str
    kind: ChannelKind
    min_severity: Severity
    pending: int = 0
    failed: int = 0
    last_error: str = Field("", validation_alias="trouble", serialization_alias="trouble")
    """Empty if the last delivery attempt succeeded."""


class AlertOverview(ResultModel):
    active: list[ActiveAlert]
    """The latest change of each unresolved alert, by descending severity."""
    rules: list[Rule]
    """Includes the built-in rules."""
    budgets: list[Budget]
    channels: list[AlertChannelStatus]
    evaluated_at: Timestamp | None
    problems: list[str]
    """Every reason why an alert might not be delivered."""


class AlertBacktest(ResultModel):
    start: Timestamp = Field(validation_alias="from", serialization_alias="from")
    end: Timestamp = Field(validation_alias="to", serialization_alias="to")
    changes: list[AlertChange]
    steps: dict[str, str]
    """The interval between evaluations, by rule or budget name."""
    skipped: list[str]
    """The rules whose measure has no stored history."""
