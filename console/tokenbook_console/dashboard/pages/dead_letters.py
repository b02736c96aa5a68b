"""Replays or discards one dead letter, or all that match a search. The Pipeline page lists them."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import TypeAdapter

from tokenbook_console.api.context import Admin, AppServices, Db, Services
from tokenbook_console.dashboard.forms import FormState, SubmittedForm, build_redirect
from tokenbook_console.dashboard.listing import MAX_SEARCH_LENGTH, ListPage, ListSpec, ListState
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.ingestion import dead_letter_queries as queries
from tokenbook_ledger.ingestion import dead_letters
from tokenbook_ledger.ingestion.dead_letter_queries import DeadLetterFilter
from tokenbook_ledger.ingestion.results import DeadLetter
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.event import Timestamp

router = APIRouter(route_class=PageRoute, prefix="/pipeline/dead-letters")

type Action = Literal["replay", "discard"]
Search = Annotated[str, Query(max_length=MAX_SEARCH_LENGTH)]

_LETTERS = ListSpec("letters", "dead letter", queries.SORT_COLUMNS, "-received", "id, tenant or reason", page_size=10)
_MAX_EDITABLE_CHARS = 100_000  # a form field is limited to 1 MiB
_ACTION_ADAPTER: TypeAdapter[Action] = TypeAdapter(Action)
_TIMESTAMP_ADAPTER = TypeAdapter(Timestamp)


def query_letter_page(request: Request, db: Database) -> ListPage[DeadLetter]:
    def load_rows(state: ListState) -> tuple[list[DeadLetter], int]:
        selection = DeadLetterFilter(search=state.search)
        rows = queries.list_dead_letters(db, selection, state.page_size, state.offset, state.sort)
        return rows, queries.count_dead_letters(db, selection).record_count if rows else 0

    return _LETTERS.query_page(request, load_rows)


@router.get("")
def show_bulk_form(request: Request, _: Admin, db: Db, action: Action = "replay", search: Search = "") -> Response:
    return _render_bulk_form(request, db, FormState(), action, search)


@router.post("")
def submit_bulk_form(
    request: Request,
    admin: Admin,
    services: AppServices,
    form: SubmittedForm,
    action: Action = "replay",
    search: Search = "",
) -> Response:
    reason = form.parse_reason()
    with form.catch_errors():
        selection = DeadLetterFilter(search=search, until=_TIMESTAMP_ADAPTER.validate_python(form["until"]))
        if not form.errors:
            return _resolve_letters(services, action, selection, admin.name, reason)
    return _render_bulk_form(request, services.db, form, action, search)


@router.get("/{letter_id}")
def show_dead_letter(request: Request, _: Admin, db: Db, letter_id: str) -> Response:
    text = _load_record_text(db, letter_id)
    form = FormState({"record": text} if len(text) <= _MAX_EDITABLE_CHARS else {})
    return _render_letter(request, db, form, letter_id)


@router.post("/{letter_id}")
def submit_dead_letter(
    request: Request, admin: Admin, services: AppServices, form: SubmittedForm, letter_id: str
) -> Response:
    db, reason = services.db, form.parse_reason()
    # A browser converts the line breaks of a text area.
    original_lines = _load_record_text(db, letter_id).strip().splitlines()
    is_edited = "record" in form.values and form["record"].splitlines() != original_lines
    with form.catch_errors():
        action = _ACTION_ADAPTER.validate_python(form["step"])
        if not form.errors and action == "replay" and is_edited:
            record = form["record"].encode()
            dead_letters.replay_corrected_record(db, services.publisher.publish, letter_id, record, admin.name, reason)
            return build_redirect("/pipeline", "Replayed the corrected record.")
        if not form.errors:
            return _resolve_letters(services, action, DeadLetterFilter([letter_id]), admin.name, reason)
    return _render_letter(request, db, form, letter_id)


def _resolve_letters(
    services: Services, action: Action, selection: DeadLetterFilter, actor: str, reason: str
) -> Response:
    if action == "discard":
        count = dead_letters.discard_records(services.db, selection, actor, reason).discarded
        return build_redirect("/pipeline", f"Discarded {format_count(count, 'dead letter')}.")
    result = dead_letters.replay_records(services.db, services.publisher.publish, selection, actor, reason)
    remainder = f"Still invalid: {format_count(result.still_invalid, 'record')}. Correct or discard each one."
    if result.still_invalid and not result.replayed:
        raise UserError("The record is still invalid. Correct it, or discard it." if selection.ids else remainder)
    message = f"Replayed {format_count(result.replayed, 'dead letter')}."
    return build_redirect("/pipeline", f"{message} {remainder}" if result.still_invalid else message)


def _load_record_text(db: Database, letter_id: str) -> str:
    return queries.load_payload(db, letter_id).decode(errors="replace")


def _render_bulk_form(request: Request, db: Database, form: FormState, action: Action, search: str) -> Response:
    summary = queries.count_dead_letters(db, DeadLetterFilter(search=search))
    causes = queries.list_top_causes(db, DeadLetterFilter(search=search, until=summary.last_received_at))
    return render_page(
        request, "dead_letters.html", form=form, action=action, search=search, summary=summary, causes=causes
    )


def _render_letter(request: Request, db: Database, form: FormState, letter_id: str) -> Response:
    if not (rows := queries.list_dead_letters(db, DeadLetterFilter([letter_id]), 1)):
        raise NotFound(f"The dead letter {letter_id} has been replayed or discarded. See the audit log.")
    return render_page(request, "dead_letter.html", form=form, letter=rows[0])
