from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from tokenbook_console.api.budgets import Budgets
from tokenbook_console.api.context import Admin, Caches, Db, Reader
from tokenbook_console.api.errors import describe_errors
from tokenbook_ledger.alerts import backtest, builtin, listing, silence_store, silences, store
from tokenbook_ledger.alerts.results import (
    AlertBacktest,
    AlertChange,
    AlertHistory,
    AlertOverview,
    Silence,
    SilenceHistory,
    SilenceList,
)
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.alerts.silence_requests import AcknowledgementRequest, SilenceRequest
from tokenbook_ledger.periods import Period
from tokenbook_ledger.rates.requests import Reason

router = APIRouter(tags=["alerts"])

_TEST_ERRORS = describe_errors(
    {400: "The running rules have no channel.", 404: "No channel has this name.", 503: "A worker is writing alerts."}
)
_BACKTEST_ERRORS = describe_errors(
    {400: "The rules or the period are invalid, or exceed a limit.", 404: "No rule or budget has this name."}
)
_SILENCE_ERRORS = describe_errors(
    {400: "A label or the duration is invalid, or a limit is reached.", 404: "No running rule or budget has the name."}
)
_ACKNOWLEDGEMENT_ERRORS = describe_errors(
    {400: "The duration is invalid, or the severity has changed.", 404: "No firing alert has the id."}
)
_END_ERRORS = describe_errors({400: "Several ids have this prefix.", 404: "No unexpired silence has the id."})


class SilenceEndRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    reason: Reason = Field(description="Recorded in the audit log")


class BacktestRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rules: str | None = Field(None, description="The text of a rules file. Default: the running rules")
    file: str = Field("rules", description="The file name to use in error messages")
    name: str | None = Field(None, description="The name of one rule or budget. Default: all")
    start: str | None = Field(None, alias="from")
    end: str | None = Field(None, alias="to")
    since: str | None = Field(None, description="Default: 7d, unless `from` is set")


@router.get("/v1/alerts")
def get_alerts(db: Db, _: Reader, budgets: Budgets) -> AlertOverview:
    """The active alerts with their current values, the running rules, and why an alert might not be delivered."""
    return listing.query_overview(db, budgets, listing.list_active_alerts(db))


@router.get("/v1/alerts/history", responses=describe_errors({400: "The period is invalid."}))
def get_alert_history(
    db: Db,
    _: Reader,
    rule: str | None = None,
    start: Annotated[str | None, Query(alias="from")] = None,
    end: Annotated[str | None, Query(alias="to")] = None,
    since: str | None = None,
    limit: Annotated[int, Query(ge=1, le=listing.MAX_HISTORY_ROWS)] = 100,
) -> AlertHistory:
    """State changes, newest first, each with its deliveries."""
    return listing.query_history(db, Period.parse(start, end, since), rule, limit)


@router.get("/v1/alerts/silences")
def get_silences(db: Db, _: Reader) -> SilenceList:
    """The silences and acknowledgements that are in effect."""
    return SilenceList(rows=silences.list_silences(db, store.load_active_alerts(db)))


@router.get("/v1/alerts/silences/history")
def get_silence_history(
    db: Db,
    _: Reader,
    limit: Annotated[int, Query(ge=1, le=listing.MAX_HISTORY_ROWS, description="The maximum number of rows")] = 100,
) -> SilenceHistory:
    """The audit log of silences and acknowledgements, newest first."""
    return SilenceHistory(rows=silence_store.list_records(db, limit))


@router.post("/v1/alerts/silences", responses=_SILENCE_ERRORS)
def post_silence(db: Db, admin: Admin, budgets: Budgets, body: SilenceRequest) -> Silence:
    """Suppress the matching alerts from the channels. Those that still fire are sent when the silence ends."""
    return silences.create_silence(db, budgets, body, admin.name)


@router.post("/v1/alerts/acknowledgements", responses=_ACKNOWLEDGEMENT_ERRORS)
def post_acknowledgement(db: Db, admin: Admin, body: AcknowledgementRequest) -> Silence:
    """Tell the channels that an alert is being handled. It is sent again if it escalates, or still fires at expiry."""
    return silences.acknowledge_alert(db, body, admin.name)


@router.post("/v1/alerts/silences/{silence_id}/end", responses=_END_ERRORS)
def post_silence_end(db: Db, admin: Admin, silence_id: str, body: SilenceEndRequest) -> Silence:
    """End a silence or an acknowledgement now. A unique prefix of its id is enough."""
    return silences.end_silence(db, silence_id, body.reason, admin.name)


@router.post("/v1/alerts/test", responses=_TEST_ERRORS)
def post_test_alert(db: Db, admin: Admin, caches: Caches, channel: str | None = None) -> AlertChange:
    """Queue a test alert for `channel`, or for all channels. `/v1/alerts/history` shows its delivery status."""
    return builtin.enqueue_test_alert(db, caches.rule_sets.load_rules(), channel, admin.name)


@router.post("/v1/alerts/backtest", responses=_BACKTEST_ERRORS)
def post_backtest(db: Db, _: Reader, caches: Caches, body: BacktestRequest) -> AlertBacktest:
    """The changes that the rules would have produced on the stored events. Nothing is stored or sent."""
    rules = caches.rule_sets.load_rules() if body.rules is None else parse_rules(body.rules, body.file)
    period = Period.parse(body.start, body.end, body.since or (None if body.start else "7d"))
    return backtest.run_backtest(db, rules, body.name, period)
