from datetime import UTC, datetime

from tokenbook import attribution, delivery


def outcome(trace_id: object, *, correct: bool) -> None:
    """Record whether the answer of the calls tagged with `trace_id` was correct, from any process at any later time.

    The latest outcome of a trace applies. Raises `ValueError` if `trace_id` is empty or `correct` is not a boolean.
    """
    trace_label = "" if trace_id is None else attribution.to_label_text(trace_id)
    if not trace_label:
        raise ValueError("outcome() needs the trace id that the answer's calls were tagged with")
    if correct not in (True, False):
        raise ValueError("outcome() takes correct=True or correct=False; compare a score with your own threshold")
    # Microsecond precision, so that an immediate correction has a later timestamp.
    ts = datetime.now(UTC).isoformat(timespec="microseconds")
    notice = {"tokenbook_notice": "outcome", "event_id": delivery.generate_id(), "ts": ts}
    delivery.emit_event({**notice, "trace_id": trace_label, "correct": bool(correct)})
