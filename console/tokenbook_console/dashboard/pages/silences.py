"""The forms that silence and acknowledge alerts."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tokenbook_console.api.budgets import Budgets
from tokenbook_console.api.context import Admin, Db
from tokenbook_console.dashboard.filters import format_timestamp
from tokenbook_console.dashboard.forms import FormState, SubmittedForm, build_redirect
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.selection import build_link
from tokenbook_ledger.alerts import silence_store, silences, store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.silence_requests import (
    MAX_LABELS,
    AcknowledgementRequest,
    SilenceRequest,
    parse_labels,
    parse_silence_duration,
)
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.storage.database import Database

router = APIRouter(route_class=PageRoute)

AlertId = Annotated[str, Query(alias="alert")]
SilenceId = Annotated[str, Query(alias="id")]

_DEFAULT_DURATION = "4h"
_LABEL_FIELDS = tuple(f"label_{number}" for number in range(1, MAX_LABELS + 1))


@router.get("/alerts/silence")
def show_silence_form(request: Request, _: Admin, db: Db, alert_id: AlertId = "") -> Response:
    """With `alert`, the form has the rule and the labels of that alert."""
    values = {"duration": _DEFAULT_DURATION}
    if alert := _find_alert(db, alert_id):
        pairs = (f"{name}={value}" for name, value in alert.labels.items())
        values |= {"rule": alert.rule, **dict(zip(_LABEL_FIELDS, pairs, strict=False))}
    return _render_silence_form(request, FormState(values))


@router.post("/alerts/silence")
def submit_silence(request: Request, admin: Admin, db: Db, budgets: Budgets, form: SubmittedForm) -> Response:
    fields = _parse_expiring_fields(form)
    pairs: list[str] = []
    with form.catch_errors("rule"):
        silences.check_subject(db, budgets, form["rule"], {})
    for name in (name for name in _LABEL_FIELDS if form[name] and "rule" not in form.errors):
        with form.catch_errors(name):
            silences.check_subject(db, budgets, form["rule"], parse_labels([*pairs, form[name]]))
            pairs.append(form[name])
    if not form.errors:
        with form.catch_errors():
            body = SilenceRequest(rule=form["rule"], labels=parse_labels(pairs), **fields)
            silence = silences.create_silence(db, budgets, body, admin.name)
            count = sum(bool(silence_store.find_silence([silence], alert)) for alert in store.load_active_alerts(db))
            message = f"Silenced until {format_timestamp(silence.expires_at)} UTC."
            return build_redirect("/alerts", f"{message} It matches {format_count(count, 'firing alert')}.")
    return _render_silence_form(request, form)


@router.get("/alerts/acknowledge")
def show_acknowledgement_form(request: Request, _: Admin, db: Db, alert_id: AlertId = "") -> Response:
    return _render_acknowledgement_form(request, db, alert_id, FormState({"duration": _DEFAULT_DURATION}))


@router.post("/alerts/acknowledge")
def submit_acknowledgement(
    request: Request, admin: Admin, db: Db, form: SubmittedForm, alert_id: AlertId = ""
) -> Response:
    fields = _parse_expiring_fields(form) | {"alert_id": alert_id, "severity": form["severity"] or None}
    if not form.errors:
        with form.catch_errors():
            record = silences.acknowledge_alert(db, AcknowledgementRequest.model_validate(fields), admin.name)
            return build_redirect("/alerts", f"Acknowledged until {format_timestamp(record.expires_at)} UTC.")
    return _render_acknowledgement_form(request, db, alert_id, form)


@router.get("/alerts/silence/end")
def show_end_form(request: Request, _: Admin, db: Db, silence_id: SilenceId = "") -> Response:
    return _render_end_form(request, db, silence_id, FormState())


@router.post("/alerts/silence/end")
def submit_end(request: Request, admin: Admin, db: Db, form: SubmittedForm, silence_id: SilenceId = "") -> Response:
    reason = form.parse_reason()
    if not form.errors:
        with form.catch_errors():
            ended = silences.end_silence(db, silence_id, reason, admin.name)
            return build_redirect("/alerts", f"The {ended.kind} has ended.")
    return _render_end_form(request, db, silence_id, form)


def _parse_expiring_fields(form: FormState) -> dict[str, str]:
    with form.catch_errors("duration"):
        parse_silence_duration(form["duration"])
    return {"duration": form["duration"], "reason": form.parse_reason()}


def _find_alert(db: Database, alert_id: str) -> Alert | None:
    return next((alert for alert in store.load_active_alerts(db) if alert.alert_id == alert_id), None)


def _render_silence_form(request: Request, form: FormState) -> Response:
    """The form has one more label field than is filled in, and at least two."""
    last_number = max((number for number, name in enumerate(_LABEL_FIELDS, 1) if form[name]), default=1)
    names = _LABEL_FIELDS[: last_number + 1]
    return render_page(
        request, "silence_form.html", form=form, operation="silence", action="/alerts/silence", label_fields=names
    )


def _render_acknowledgement_form(request: Request, db: Database, alert_id: str, form: FormState) -> Response:
    action, alert = build_link("/alerts/acknowledge", {"alert": alert_id}), _find_alert(db, alert_id)
    return render_page(request, "silence_form.html", form=form, operation="acknowledge", action=action, subject=alert)


def _render_end_form(request: Request, db: Database, silence_id: str, form: FormState) -> Response:
    in_effect = silences.list_silences(db, store.load_active_alerts(db))
    silence = next((item for item in in_effect if item.id == silence_id), None)
    action = build_link("/alerts/silence/end", {"id": silence_id})
    return render_page(request, "silence_form.html", form=form, operation="end", action=action, subject=silence)
