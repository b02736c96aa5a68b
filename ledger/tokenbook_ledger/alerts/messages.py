"""Formats alert messages as plain text. Each kind of channel applies its own escaping."""

import shlex
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal

from tokenbook_ledger.alerts.conditions import AlertCondition, Level
from tokenbook_ledger.alerts.results import AlertChange, AlertDriver, LateBreach
from tokenbook_ledger.formatting import format_amount, format_cost, format_significant
from tokenbook_schemas.rules import RUN_MEASURES, SUM_MEASURES, Budget

_MAX_LABEL_CHARS = 80
_LOWER_BOUND_MEASURES = (*SUM_MEASURES, *RUN_MEASURES, "no_data", "billed_and_estimated_cost_usd")
_DRIVER_HEADINGS = frozendict(tenant="Tenants", feature="Features", prompt_version="Prompt versions")


def format_measure_value(measure: str, value: Decimal) -> str:
    if measure.endswith("_usd"):
        return format_amount(value)
    if measure.endswith(("_share", "_rate")):
        return f"{format_significant(value * 100)}%"
    if measure == "spend_vs_baseline":
        return f"{value:,.1f}x"
    return f"{value.normalize():,f}"


def _format_label(text: str) -> str:
    """Reduce `text`, which is untrusted, to one printable line that is truncated at `_MAX_LABEL_CHARS`."""
    line = "".join(char if char.isprintable() else " " for char in text[: _MAX_LABEL_CHARS + 1])
    return f"{line[:_MAX_LABEL_CHARS]}…" if len(line) > _MAX_LABEL_CHARS else line or "(none)"


def format_subject(rule_name: str, labels: Mapping[str, str]) -> str:
    group = ", ".join(f"{_format_label(name)}={_format_label(value)}" for name, value in labels.items())
    return f"{rule_name} ({group})" if labels else rule_name


def format_breach(condition: AlertCondition, level: Level, value: Decimal) -> str:
    if isinstance(condition.definition, Budget):
        spent = format_measure_value(condition.measure, value)
        limit = format_measure_value(condition.measure, condition.definition.limit_usd)
        return f"{spent} spent in {condition.window}, which reaches {level.rank}% of the {limit} budget"
    if condition.measure == "no_data":
        return f"no calls in the last {condition.window}"
    return f"{_format_current_value(condition, value)}, {_format_threshold(condition, level)}"


def format_late_breach(condition: AlertCondition, level: Level, value: Decimal, late: LateBreach) -> str:
    if isinstance(condition.definition, Budget):
        return f"late alert: {format_breach(condition, level, value)}"
    if condition.kind == "budget":
        return f"late alert: {value:,} more scopes of stored budgets were past a threshold at the end of their period"
    window = f"the {condition.window} to {format_time(late.window_end)}"
    if condition.measure == "no_data":
        return f"late alert: no calls in {window}"
    peak = f"{condition.measure} was {format_measure_value(condition.measure, value)} over {window}"
    return f"late alert: {peak}, {_format_threshold(condition, level)}"


def format_time(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M:%S} UTC"


def format_recovery(condition: AlertCondition, value: Decimal | None) -> str:
    if value is None and condition.measure in RUN_MEASURES:
        threshold = _format_threshold(condition, condition.levels[0])
        return f"{condition.measure} over the last {condition.window} is no longer {threshold}"
    if value is None:
        return f"no data to measure in the last {condition.window}"
    if condition.measure == "no_data":
        return f"calls have resumed, {format_measure_value(condition.measure, value)} in the last {condition.window}"
    return f"{_format_current_value(condition, value)}, no longer {_format_threshold(condition, condition.levels[0])}"


def _format_current_value(condition: AlertCondition, value: Decimal) -> str:
    window = f" over the last {condition.window}" if condition.window else ""
    return f"{condition.measure} is {format_measure_value(condition.measure, value)}{window}"


def _format_threshold(condition: AlertCondition, level: Level) -> str:
    return f"{'below' if condition.is_below else 'above'} {format_measure_value(condition.measure, level.threshold)}"


def mark_lower_bound(summary: str, measure: str, value: Decimal) -> str:
    """Return the `summary` of a breach of a cost rule or a budget, with `value` shown as a lower bound."""
    exact, partial = format_measure_value(measure, value), format_cost(value, is_partial=True)
    for template in (f": {measure} is {{}} ", f": {measure} was {{}} ", ": {} spent in "):
        subject, match, rest = summary.rpartition(template.format(exact))  # a label may contain the same text
        if match:
            return subject + template.format(partial) + rest
    return summary


def format_text(alert: AlertChange) -> str:
    return "\n".join([format_headline(alert), *format_details(alert)])


def format_headline(alert: AlertChange) -> str:
    status = alert.state if alert.state in ("resolved", "acknowledged") else alert.severity
    return f"[{status.upper()}] {alert.summary}"


def format_details(alert: AlertChange) -> list[str]:
    if alert.state == "resolved":
        return [f"It had been firing since {format_time(alert.started_at)}."]
    if alert.state == "acknowledged":
        return [alert.note]
    lines = [alert.note] if alert.note else []
    if alert.is_repeat and alert.selection and not alert.late:
        lines.append(f"The figures are those of {format_time(alert.selection.end)}.")
    if alert.late and alert.kind == "budget":
        lines.append(f"The period ended at {format_time(alert.late.window_end)}, before this spend was evaluated.")
    elif alert.late and alert.threshold is not None:
        start, end = format_time(alert.late.breach_start), format_time(alert.late.breach_end)
        lines.append(f"The rule was breached between {start} and {end}, but those events were evaluated late.")
    if (trace_id := alert.labels.get("trace_id")) and trace_id.isprintable():
        arguments = ["--", trace_id] if trace_id.startswith("-") else [trace_id]
        lines.append(f"See the run: tokenbook trace {shlex.join(arguments)}")
    lines += format_drivers(alert)
    return [*lines, alert.description] if alert.description else lines


def format_drivers(alert: AlertChange) -> list[str]:
    if not (drivers := alert.drivers):
        return []
    quantity, window = drivers.quantity, drivers.window
    end = f" before {format_time(alert.late.window_end)}" if alert.late else ""
    period = f"the last {window}{end} (and the {window} before)"
    if drivers.is_budget_period:
        period = f"{window} (and the whole period before)"
    lines = [f"Behind it, by {quantity} in {period}:"]
    for field, top in drivers.top.items():
        suffix = f" in the last {drivers.shorter_windows[field]}" if field in drivers.shorter_windows else ""
        ranking = ", ".join(_format_driver(driver, quantity) for driver in top)
        lines.append(f"{_DRIVER_HEADINGS[field]}{suffix}: {ranking}")
    return lines


def format_reading(measure: str, value: Decimal | None, is_partial: bool) -> str:
    """A partial sum is a lower bound. A partial ratio or percentile may be too high or too low."""
    if value is None:
        return "no data"
    if measure.endswith("_usd") and measure in _LOWER_BOUND_MEASURES:
        return format_cost(value, is_partial)
    text = format_measure_value(measure, value)
    if not is_partial:
        return text
    return f"≥ {text}" if measure in _LOWER_BOUND_MEASURES else f"{text}, from incomplete data"


def _format_driver(driver: AlertDriver, quantity: str) -> str:
    value = format_reading(quantity, driver.value, driver.is_partial)
    previous = format_reading(quantity, driver.previous, driver.previous_is_partial)
    return f"{_format_label(driver.name)} {value} ({previous})"
