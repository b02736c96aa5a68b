"""`record`: manual events for spend that the tap does not meter."""

import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
lazy from difflib import get_close_matches

lazy from pydantic import ValidationError

from tokenbook import attribution, delivery, scopes
from tokenbook_schemas.limits import AGENT_LABELS, TOKEN_COUNTERS
lazy from tokenbook import budgets, estimates
lazy from tokenbook.estimates.runs import add_manual_event
lazy from tokenbook_schemas import UsageEvent

_FIELD_ALIASES = frozendict(
    cost_usd="reported_cost_usd",
    units="billed_units",
    **{counter.removeprefix("billed_"): counter for counter in TOKEN_COUNTERS},
)


def record(
    provider: str,
    *,
    model: str | None = None,
    category: str = "model",
    cost_usd: Decimal | str | float | None = None,
    units: Mapping[str, float] | None = None,
    ts: datetime | str | None = None,
    **fields: Any,
) -> str:
    """Record one event with the current tags, and return its id.

    `fields` are labels, or any other fields of `UsageEvent`; token counters may omit the `billed_` prefix. Repeated
    calls with the same `event_id` count once if they have the same `ts`, or if their `ts` differ by at most one hour.
    Raises `TypeError` for an unknown field and `ValueError` for an invalid value.
    """
    units = None if units is None else dict(units)
    arguments = {"cost_usd": cost_usd, "units": units, "ts": ts, "model": model, **fields}
    event = {"provider": provider, "model": "", "status": "ok", "category": category}
    event.update(event_id=delivery.generate_id(), ts=delivery.format_current_time())
    labels = {}
    can_validate = not sys.is_finalizing()  # pydantic cannot be imported then; the ledger still validates the event
    for name, value in arguments.items():
        field = _FIELD_ALIASES.get(name, name)
        if value is None:
            continue
        if field in attribution.LABEL_NAMES or field == "tags":
            labels[field] = value
        elif can_validate and field not in UsageEvent.__pydantic_fields__:
            raise TypeError(_format_unknown_field_error(name))
        elif field != name and arguments.get(field) is not None:
            raise TypeError(f"record() got both {name} and {field}, which are the same field")
        else:
            event[field] = value
    if arguments.get("event_id") is not None and ts is None:
        raise TypeError("record() needs ts with event_id: duplicates with another ts count once only within one hour")
    with scopes.tags(**labels):
        event |= attribution.get_current_labels(is_model_call=False)
    if can_validate:
        event = _validate_event(event, arguments)
        delivery.check_settings()
        if estimates.in_use:
            add_manual_event(event)
    delivery.emit_event(event)
    if can_validate and budgets.enforcing:
        budgets.add_usage([event])
    delivery.block_if_terminating()
    return str(event["event_id"])


def _validate_event(event: dict[str, Any], arguments: Mapping[str, object]) -> dict[str, Any]:
    try:
        model = UsageEvent.model_validate(event)
    except ValidationError as error:
        aliases = {field: name for name, field in _FIELD_ALIASES.items() if arguments.get(name) is not None}
        problems = (
            f"{'.'.join(aliases.get(key, key) for key in map(str, detail['loc']))}: {detail['msg']}"
            for detail in error.errors()
        )
        raise ValueError(f"record() got an invalid {'; '.join(problems)}") from None
    _check_total_includes_parts(event, "billed_input_tokens", "billed_cache_read_tokens", "billed_cache_write_tokens")
    _check_total_includes_parts(event, "billed_output_tokens", "billed_reasoning_tokens")
    event.update(event_id=str(model.event_id), usage_state=model.usage_state)
    if arguments["ts"] is not None:
        event["ts"] = model.ts.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if model.reported_cost_usd is not None:
        event["reported_cost_usd"] = format(model.reported_cost_usd, "f")
    if model.billed_units:
        event["billed_units"] = model.billed_units
    return event


def _check_total_includes_parts(event: Mapping[str, Any], total_field: str, *part_fields: str) -> None:
    total = event.get(total_field, 0)
    if sum(event.get(part, 0) for part in part_fields) > total:
        parts = " and ".join(f"{part} ({event[part]})" for part in part_fields if part in event)
        raise ValueError(f"record() got {total_field} ({total}), which must include {parts}")


def _format_unknown_field_error(name: str) -> str:
    matches = get_close_matches(name, [*_FIELD_ALIASES, *AGENT_LABELS, *UsageEvent.__pydantic_fields__], n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"for a custom tag, pass tags={{{name!r}: ...}}"
    return f"record() got an unknown field {name!r}; {hint}"
