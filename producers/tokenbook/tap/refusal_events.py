"""Emits the event of a refused call."""

from tokenbook import delivery, faults
from tokenbook.budgets import BudgetExceeded
from tokenbook.dialects.values import EventFields
from tokenbook.refusal import Refused
from tokenbook_schemas.limits import MAX_LABEL_CHARS, MAX_TAGS, OMITTED_REFUSALS_TAG, REFUSED_BY_TAG, STATUS_REFUSED
lazy from tokenbook.delivery.refusal_quota import take_refusal_slot
lazy from tokenbook.estimates.limits import LimitExceeded
lazy from tokenbook.estimates.runs import RunLimitExceeded

_OMITTED_FIELDS = frozenset(("usage_flag", "part", "tags"))
_ADDED_TAG_COUNT = 2


def record_refusal(event: EventFields, refusal: Refused) -> None:
    """`event` has the ids and labels of the call that did not start. Never raises."""
    try:
        error_type, refused_by = _classify_refusal(refusal)
        quota_key = (event.get("tenant"), event.get("feature"), event.get("user_id"), error_type, refused_by)
        omitted_count = 0 if delivery.capture_callbacks else take_refusal_slot(quota_key)
        if omitted_count is None:
            return
        tags = dict(list(event.get("tags", {}).items())[: MAX_TAGS - _ADDED_TAG_COUNT])
        if refused_by:
            tags[REFUSED_BY_TAG] = refused_by[:MAX_LABEL_CHARS]
        if omitted_count:
            tags[OMITTED_REFUSALS_TAG] = str(omitted_count)
        fields = {name: value for name, value in event.items() if name not in _OMITTED_FIELDS}
        delivery.emit_refusal({"status": STATUS_REFUSED, **fields, "error_type": error_type, "tags": tags})
    except Exception:
        faults.report_exception("the event of a refusal")


def _classify_refusal(refusal: Refused) -> tuple[str, str | None]:
    """Return the event's `error_type`, and the name of the budget or limit."""
    if isinstance(refusal, BudgetExceeded):
        return f"budget_{refusal.reason}", refusal.status.budget
    if isinstance(refusal, LimitExceeded):
        return "request_limit", refusal.limit
    return ("run_limit", refusal.limit) if isinstance(refusal, RunLimitExceeded) else (type(refusal).__name__, None)
