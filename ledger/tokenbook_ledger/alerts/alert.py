"""An alert change as the worker stores it. Its JSON keys are the stored format of `alert_changes.body`."""

from collections.abc import Mapping

from pydantic import ConfigDict, Field

from tokenbook_ledger.alerts.results import AlertChange
from tokenbook_ledger.digests import compute_digest
from tokenbook_schemas.rules import Severity


class Alert(AlertChange):
    """Adds the fields that neither the API nor a channel receives."""

    model_config = ConfigDict(extra="ignore", frozen=False)

    identity: str = ""  # `AlertCondition.identity` when the alert fired
    rank: int = 0  # `Level.rank` of the highest level reached
    revision: int = 0
    previous_severity: Severity | None = None
    """The severity that the channels last received, if this change replaces it."""
    channels: tuple[str, ...] = ()  # the recipients of this change
    notified_channels: tuple[str, ...] = Field(default=(), validation_alias="told", serialization_alias="told")
    """The channels that have received any change since the alert fired."""
    suppressed_channels: tuple[str, ...] = ()  # the recipients that `silence_id` removed
    incident_keys: tuple[str, ...] = ()
    """One PagerDuty `dedup_key` for each level reached since the alert fired. Read it with `get_incident_keys`."""

    @property
    def notified_severity(self) -> Severity | None:
        """The severity that the channels have after this change, or None if a silence suppressed every change."""
        return self.previous_severity if self.silence_id else self.severity

    @property
    def is_new(self) -> bool:
        """Whether this change counts toward the limit on new alerts."""
        return self.state == "firing" and not self.is_repeat

    def compute_level_key(self) -> str:
        """The key changes when the alert escalates or fires again."""
        return compute_digest(self.alert_id, self.started_at.isoformat(), self.rank)

    def get_incident_keys(self) -> tuple[str, ...]:
        """The last key is that of the current level. A change that an earlier release stored has no `incident_keys`."""
        default_keys = (self.alert_id,) if self.state == "firing" else (self.alert_id, f"{self.alert_id}-escalated")
        return self.incident_keys or default_keys

    def to_result(self) -> AlertChange:
        return AlertChange(**{name: getattr(self, name) for name in AlertChange.model_fields})


def compute_alert_id(ledger_id: str, rule_name: str, identity: str, labels: Mapping[str, str] | None) -> str:
    """`ledger_id` keeps two ledgers that share a PagerDuty service from resolving each other's alerts."""
    return compute_digest(ledger_id, rule_name, identity, labels)
