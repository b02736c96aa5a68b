"""Expected steps and cache rules. The user's stored rules take precedence over the built-in ones."""

from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tokenbook_ledger.config_files import parse_toml
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.rag_settings import MAX_SETTINGS_BYTES, CacheRule, RagSettings, Workflow

_MAX_REPORTED_ERRORS = 20
_TABLE_MODELS: frozendict[str, type[BaseModel]] = frozendict(cache=CacheRule, workflows=Workflow)


class CachePolicy(NamedTuple):
    """The cache rules resolved for one model. `CacheRule` documents the fields."""

    minimum_tokens: int
    lifetime_minutes: float
    step_tokens: int = 1
    long_lifetime_minutes: float | None = None
    needs_breakpoint: bool = False

    def compute_readable_tokens(self, prefix_tokens: int) -> int:
        return prefix_tokens - prefix_tokens % self.step_tokens if prefix_tokens >= self.minimum_tokens else 0


def parse_settings(text: str) -> RagSettings:
    """Raise `UserError` if `text` is too long, is not TOML, or has an invalid key or value."""
    document = parse_toml(text, "The RAG settings", max_bytes=MAX_SETTINGS_BYTES)
    try:
        return RagSettings.model_validate(document)
    except ValidationError as error:
        lines = map(_format_error, error.errors()[:_MAX_REPORTED_ERRORS])
        raise UserError("\n".join(["The RAG settings were not applied.", *lines])) from None


def _format_error(error: ErrorDetails) -> str:
    location = ".".join(str(key + 1 if isinstance(key, int) else key) for key in error["loc"]) or "workflows"
    if error["type"] != "extra_forbidden":
        return f"{location}: {error['msg'].removeprefix('Value error, ')}"
    *tables, key = error["loc"]
    model = _TABLE_MODELS[str(tables[0])] if tables else RagSettings
    return f"{location}: unknown key. {format_choices_hint(str(key), tuple(model.model_fields))}"


def save_settings(db: Database, text: str, actor: str) -> RagSettings:
    if not text.strip():
        raise UserError("The RAG settings are empty. To clear the stored ones, write `cache = []`.")
    settings = parse_settings(text)
    db.insert_rows("rag_settings", [{"text": text, "actor": actor}])
    return settings


def load_settings_text(db: Database) -> str:
    return str(db.query_value("SELECT argMax(text, applied_at) FROM rag_settings"))


def load_settings(db: Database) -> RagSettings:
    return parse_settings(load_settings_text(db))


@cache
def read_built_in_rules() -> str:
    return files(__package__).joinpath("cache_rules.toml").read_text("utf-8")


def resolve_cache_policy(settings: RagSettings, provider: str, model: str) -> CachePolicy | None:
    """Return None unless the matching rules set both `minimum_tokens` and `lifetime_minutes`."""
    fields: dict[str, Any] = {}
    for rule in [*settings.cache, *parse_settings(read_built_in_rules()).cache]:
        if fnmatchcase(provider.lower(), rule.provider.lower()) and fnmatchcase(model.lower(), rule.model.lower()):
            fields = rule.model_dump(exclude={"provider", "model"}, exclude_none=True) | fields
    return CachePolicy(**fields) if {"minimum_tokens", "lifetime_minutes"} <= fields.keys() else None
