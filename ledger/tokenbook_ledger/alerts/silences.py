"""Creates, lists and ends silences and acknowledgements. The worker applies them in its next round."""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from uuid import uuid4

from tokenbook_ledger.alerts import builtin, silence_store, store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.budget_evaluator import PENDING_ALERT_NAME
from tokenbook_ledger.alerts.results import Silence
from tokenbook_ledger.alerts.silence_requests import (
    AcknowledgementRequest,
    ExpiringRequest,
    SilenceRequest,
    parse_silence_duration,
)
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.rules import FIELD_VALUES, SCOPE_KEYS, WILDCARD

MAX_UNEXPIRED = 1000
_MAX_HINT_CHOICES = 20
_UNLABELLED_NAMES = (PENDING_ALERT_NAME, builtin.MISSED_WINDOWS_NAME, builtin.OLD_EVENTS_NAME)


def create_silence(db: Database, budgets: BudgetSet, request: SilenceRequest, actor: str) -> Silence:
    if not (request.rule or request.labels):
        raise UserError("A silence needs a rule, a label, or both.")
    check_subject(db, budgets, request.rule, request.labels)
    return _store_new(db, request, actor, kind="silence", rule=request.rule, labels=request.labels, level_key="")


def check_subject(db: Database, budgets: BudgetSet, rule_name: str, labels: Mapping[str, str]) -> None:
    """Raise `UserError` if no alert can match, because the caller would rely on a silence that has no effect."""
    label_names, subject = _list_label_names(db, budgets, rule_name), rule_name or "any running rule or budget"
    for name, value in labels.items():
        if name not in label_names:
            hint = _format_hint(name, label_names) if label_names else "Its alerts have no labels."
            raise UserError(f"{name!r} is not a label of {subject}. {hint}")
        if value == WILDCARD:
            raise UserError(f"Labels are matched exactly. To match every {name}, omit the label.")
        if value not in FIELD_VALUES.get(name, [value]):
            raise UserError(f"{name} is never {value!r}. {format_choices_hint(value, FIELD_VALUES[name])}")


def acknowledge_alert(db: Database, request: AcknowledgementRequest, actor: str) -> Silence:
    alerts = {alert.alert_id: alert for alert in store.load_active_alerts(db)}
    alert = alerts[_resolve_id(request.alert_id, alerts, "firing alert", "`tokenbook alerts list`")]
    if request.severity not in (None, alert.severity):
        raise UserError(f"The alert is now {alert.severity}, not {request.severity}. Review it, and try again.")
    subject = {"rule": alert.rule, "labels": alert.labels, "level_key": alert.compute_level_key()}
    return _store_new(db, request, actor, kind="acknowledgement", **subject)


def end_silence(db: Database, silence_id: str, reason: str, actor: str) -> Silence:
    """End a silence or an acknowledgement now. `silence_id` may be a unique prefix. Return the record of the end."""
    now = datetime.now(UTC)
    silences = {silence.id: silence for silence in silence_store.load_unexpired(db, now)}
    key = _resolve_id(silence_id, silences, "unexpired silence or acknowledgement", "`tokenbook alerts silences`")
    ended = silences[key].model_copy(update={"at": now, "expires_at": now, "actor": actor, "reason": reason})
    silence_store.append_record(db, "end", ended)
    return ended


def list_silences(db: Database, active_alerts: Sequence[Alert]) -> list[Silence]:
    """Return those in effect, by descending expiry. An acknowledgement ends when its alert escalates or resolves."""
    level_keys = {"", *(alert.compute_level_key() for alert in active_alerts)}
    return [item for item in silence_store.load_unexpired(db, datetime.now(UTC)) if item.level_key in level_keys]


def _store_new(db: Database, request: ExpiringRequest, actor: str, **subject: object) -> Silence:
    now, duration = datetime.now(UTC), parse_silence_duration(request.duration)
    if len(silence_store.load_unexpired(db, now)) >= MAX_UNEXPIRED:
        raise UserError(f"At most {MAX_UNEXPIRED:,} silences and acknowledgements can be unexpired. End one first.")
    audit = {"at": now, "expires_at": now + duration, "actor": actor, "reason": request.reason}
    silence = Silence.model_validate({"id": uuid4().hex, **audit, **subject})
    silence_store.append_record(db, "create", silence)
    return silence


def _list_label_names(db: Database, budgets: BudgetSet, rule_name: str) -> set[str]:
    """Return the labels that the alerts of `rule_name` can have. The empty name stands for all rules and budgets."""
    keys_by_name: dict[str, Collection[str]] = dict.fromkeys(_UNLABELLED_NAMES, ())
    keys_by_name |= {rule.name: rule.group_keys for rule in builtin.add_builtin_rules(budgets.rules)}
    if not rule_name:
        return {key for keys in (*keys_by_name.values(), SCOPE_KEYS) for key in keys}
    keys_by_name |= {name: budget.scope for name, budget in budgets.load_by_name(db, [rule_name]).items()}
    # A late alert can outlive its rule.
    keys_by_name = {alert.rule: alert.labels for alert in store.load_active_alerts(db) if alert.late} | keys_by_name
    if rule_name not in keys_by_name:
        hint = _format_hint(rule_name, [*keys_by_name, *budgets.file_budgets])
        raise NotFound(f"No running rule or budget is named {rule_name!r}. {hint}")
    return set(keys_by_name[rule_name])


def _format_hint(name: str, choices: Collection[str]) -> str:
    return format_choices_hint(name, tuple(sorted(choices)[:_MAX_HINT_CHOICES]))


def _resolve_id(prefix: str, ids: Collection[str], noun: str, command: str) -> str:
    matches = [key for key in ids if prefix.strip() and key.startswith(prefix.strip().lower())]
    if not matches:
        raise NotFound(f"No {noun} has the id {prefix!r}. {command} shows the ids.")
    if len(matches) > 1:
        raise UserError(f"{len(matches)} ids start with {prefix!r}. Give more characters.")
    return matches[0]
