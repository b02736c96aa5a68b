from collections import Counter
from datetime import datetime

from tokenbook_console.terminal.output import OutputFormat, format_dollars, print_line, print_records, print_table
from tokenbook_schemas.durations import format_duration
lazy from tokenbook_ledger.alerts.messages import format_drivers, format_reading, format_subject
lazy from tokenbook_ledger.alerts.results import (
    ActiveAlert,
    AlertBacktest,
    AlertChange,
    AlertDelivery,
    AlertHistory,
    AlertOverview,
    Silence,
    SilenceHistory,
    SilenceList,
)
lazy from tokenbook_schemas.rules import Rule

_CHANGE_FIELDS = ("at", "state", "severity", "summary")
_SILENCE_FIELDS = ("id", "kind", "applies_to", "expires_at", "actor", "reason")
_SHORT_ID_CHARS = 8


def print_overview(overview: AlertOverview, output_format: OutputFormat) -> None:
    if output_format != OutputFormat.table:
        records = (dict(alert) | {"current": _format_current_value(alert)} for alert in overview.active)
        print_records(overview, records, ["started_at", "severity", "summary", "current", "alert_id"], output_format)
        return
    for index, alert in enumerate(overview.active):
        if index:
            print_line()
        _print_active_alert(alert)
    if not overview.active:
        print_line("No alert is firing.")
    if overview.rules:
        print_line()
        _print_rules(overview)
    if overview.channels:
        print_line()
        print_records(overview, overview.channels, ["name", "kind", "min_severity", "pending", "failed"], output_format)
    for problem in overview.problems:
        print_line(f"Problem: {problem}")


def print_history(history: AlertHistory, output_format: OutputFormat) -> None:
    records = (
        _to_record(row)
        | {"deliveries": "silenced" if row.silence_id else "; ".join(map(format_delivery, row.deliveries))}
        for row in history.rows
    )
    print_records(history, records, [*_CHANGE_FIELDS, "deliveries"], output_format)


def print_backtest(backtest: AlertBacktest, output_format: OutputFormat) -> None:
    if backtest.changes or output_format != OutputFormat.table:
        print_records(backtest, map(_to_record, backtest.changes), _CHANGE_FIELDS, output_format)
    if output_format == OutputFormat.table:
        alert_counts = Counter(change.rule for change in backtest.changes if change.state == "firing")
        print_line(f"From {_format_timestamp(backtest.start)} to {_format_timestamp(backtest.end)}:")
        rows = ([name, alert_counts[name], step] for name, step in backtest.steps.items())
        print_table(["rule", "alerts", "checked every"], rows)
        if backtest.skipped:
            print_line(f"Skipped, because their measures have no stored history: {', '.join(backtest.skipped)}")


def print_silences(result: SilenceList | SilenceHistory, output_format: OutputFormat) -> None:
    if output_format == OutputFormat.table and not result.rows:
        print_line("There is no silence or acknowledgement.")
        return
    id_length = _SHORT_ID_CHARS if output_format == OutputFormat.table else None
    records = (
        dict(row)
        | {"id": row.id[:id_length], "applies_to": format_silence_subject(row)}
        | {"at": _format_timestamp(row.at), "expires_at": _format_timestamp(row.expires_at)}
        for row in result.rows
    )
    audit_fields = ("at", "action") if isinstance(result, SilenceHistory) else ()
    print_records(result, records, [*audit_fields, *_SILENCE_FIELDS], output_format)


def print_new_silence(silence: Silence) -> None:
    verb = "Silenced" if silence.kind == "silence" else "Acknowledged"
    print_line(f"{verb} {format_silence_subject(silence)} until {_format_timestamp(silence.expires_at)}.")
    print_line(f"To end it early: tokenbook alerts unsilence {silence.id[:_SHORT_ID_CHARS]} --reason TEXT")


def format_silence_subject(silence: Silence) -> str:
    return format_subject(silence.rule or "every rule", silence.labels)


def format_delivery(delivery: AlertDelivery) -> str:
    cause = f" ({delivery.detail})" if delivery.detail and delivery.status != "sent" else ""
    return f"{delivery.channel}: {delivery.status}{cause}"


def _print_active_alert(alert: ActiveAlert) -> None:
    print_line(f"{alert.alert_id[:_SHORT_ID_CHARS]}  {alert.severity}  since {_format_timestamp(alert.started_at)}")
    lines = [alert.summary, *format_drivers(alert)]
    if alert.window or alert.current:
        lines.append(f"Now: {_format_current_value(alert)}")
    for verb, record in (("Silenced", alert.silence), ("Acknowledged", alert.acknowledgement)):
        if record:
            lines.append(f"{verb} by {record.actor} until {_format_timestamp(record.expires_at)}: {record.reason}")
    for line in lines:
        print_line(f"  {line}")


def _format_current_value(alert: ActiveAlert) -> str:
    current = alert.current
    return format_reading(alert.measure, current.value, current.is_partial) if current else "not measured"


def _print_rules(overview: AlertOverview) -> None:
    alert_counts = Counter(alert.rule for alert in overview.active)
    rows = []
    for rule in overview.rules:
        window = format_duration(rule.window) if rule.window else ""
        rows.append([rule.name, _format_condition(rule), window, ", ".join(rule.group_keys)])
    for budget in overview.budgets:
        scope = ", ".join(f"{field}={value}" for field, value in budget.scope.items())
        rows.append([budget.name, f"budget of {format_dollars(budget.limit_usd)}", budget.period, scope])
    print_table(["rule", "condition", "window", "by", "firing"], ([*row, alert_counts[row[0]] or ""] for row in rows))


def _to_record(change: AlertChange) -> dict[str, object]:
    return dict(change) | {"at": _format_timestamp(change.at)}


def _format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%dT%H:%M:%S}Z"


def _format_condition(rule: Rule) -> str:
    side, thresholds = ("above", rule.above) if rule.above else ("below", rule.below)
    levels = f" {side} {', '.join(map(str, thresholds.values()))}" if thresholds else ""
    filters = {"where": rule.where, "unless": rule.unless}
    return rule.measure + levels + "".join(f", {key} {', '.join(fields)}" for key, fields in filters.items() if fields)
