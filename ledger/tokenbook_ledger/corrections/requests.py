"""The parameters of retags and erasures, which are also the API's request bodies."""

from typing import Annotated

from pydantic import AwareDatetime, BaseModel, Field

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.ingestion.corrections.rows import RETAGGABLE_LABELS
from tokenbook_ledger.ingestion.spans import LABEL_COLUMNS, TAG_PREFIX
from tokenbook_ledger.rates.requests import Reason
from tokenbook_ledger.reporting.filters import parse_filter_key
from tokenbook_schemas.event import Label, Name
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.limits import AGENT_LABELS

MAX_CONDITIONS = 16
IDENTIFIER_COLUMNS = ("user_id", "trace_id")
_PLAIN_COLUMNS = (*RETAGGABLE_LABELS, "service", "provider", "model", "category", "operation")


class RetagRequest(BaseModel, extra="forbid", use_attribute_docstrings=True):
    where: Annotated[dict[Name, Label], Field(min_length=1, max_length=MAX_CONDITIONS)]
    """A call must have all of these values. An empty value selects the calls without that label."""
    set: Annotated[dict[Name, Label], Field(min_length=1, max_length=len(RETAGGABLE_LABELS))]
    """An empty value removes the label."""
    start: str | None = Field(None, alias="from")
    end: str | None = Field(None, alias="to")

    def resolve_conditions(self) -> dict[str, str]:
        """Return `where`, keyed by column or by `tags.KEY`. Raise `UserError` for a key that a retag cannot use."""
        for name in self.set:
            if name not in RETAGGABLE_LABELS:
                raise UserError(f"A retag cannot set {name!r}. {format_choices_hint(name, RETAGGABLE_LABELS)}")
        conditions: dict[str, str] = {}
        for name, value in self.where.items():
            key = _resolve_key(name)
            if is_identifier(key) and not value:
                raise UserError(f"The condition on {name} needs a value, because an erasure also leaves it empty.")
            if conditions.setdefault(key, value) != value:
                raise UserError(f"`where` has two values for {key}.")
        return conditions


class ConfirmRetagRequest(RetagRequest):
    reason: Reason
    revision: int
    rate_revision: int
    previewed_at: AwareDatetime


class ErasureRequest(BaseModel, extra="forbid", use_attribute_docstrings=True):
    tenant: Label
    """Empty for the calls without a tenant."""
    user_id: Name


class ConfirmErasureRequest(ErasureRequest):
    reason: Reason
    revision: int


def is_identifier(key: str) -> bool:
    """Return whether an erasure can clear the column or tag `key`."""
    return key not in _PLAIN_COLUMNS


def _resolve_key(name: str) -> str:
    if parse_filter_key(name).is_negated:
        raise UserError(f"A retag cannot use the negated condition `{name}=`. Run one retag for each value to change.")
    columns, bare_name = (*_PLAIN_COLUMNS, *IDENTIFIER_COLUMNS), name.removeprefix(TAG_PREFIX)
    if bare_name in columns and (name == bare_name or bare_name in LABEL_COLUMNS):
        return bare_name
    if name in AGENT_LABELS or "" != bare_name != name:
        return TAG_PREFIX + bare_name
    hint = format_choices_hint(name, (*columns, *AGENT_LABELS, f"{TAG_PREFIX}KEY"))
    raise UserError(f"A retag cannot select calls by {name!r}. {hint}")
