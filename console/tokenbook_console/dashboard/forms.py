"""The state of an HTML form, and the response to a successful POST. `templates/forms.html` renders the fields."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated

from fastapi import Depends, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter, ValidationError

from tokenbook_console.dashboard.rendering import SECURITY_HEADERS
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.rates.requests import Reason
from tokenbook_schemas.validation_errors import describe_validation_error

BackUrl = Annotated[str | None, Query(pattern=r"^/([\w.~-][\w.~/?&=%+:,-]*)?$", max_length=2000)]
"""The page that opened this one. The pattern admits only a path on this origin."""

_REASON_ADAPTER: TypeAdapter[str] = TypeAdapter(Reason)


@dataclass
class FormState:
    values: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """Messages by field name. The key "" holds an error of the whole form."""

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "").strip()

    @contextmanager
    def catch_errors(self, name: str = "") -> Iterator[None]:
        """Store a `UserError` or a `ValidationError` as the error of the field `name`, and suppress it."""
        try:
            yield
        except UserError as error:
            self.errors.setdefault(name, str(error))
        except ValidationError as error:
            for detail in error.errors():
                path, cause = describe_validation_error(detail)
                if path in self.values and not name:
                    self.errors.setdefault(path, f"{cause}.")
                else:
                    self.errors.setdefault(name, f"{path}: {cause}.".removeprefix(": "))

    def parse_decimal(self, name: str, *, required: bool = False, signed: bool = False) -> Decimal | None:
        """Return None if the field is empty or invalid. A comma is rejected, because 1,500 is ambiguous."""
        text = self[name].replace("$", "", 1)
        if not self[name]:
            if required:
                self.errors[name] = "Enter a number."
        elif "," in text:
            self.errors[name] = "Write the number with a decimal point and no comma, as in 1234.50."
        elif not re.fullmatch(r"[-+]?([0-9]{1,15}(\.[0-9]{0,18})?|\.[0-9]{1,18})", text):
            self.errors[name] = "Write a plain number, as in 1234.50."
        elif Decimal(text) < 0 and not signed:
            self.errors[name] = "The number must not be negative."
        else:
            return Decimal(text)
        return None

    def parse_reason(self) -> str:
        if not self["reason"]:
            self.errors["reason"] = "Enter a reason for the audit log."
        with self.catch_errors("reason"):
            _REASON_ADAPTER.validate_python(self["reason"])
        return self["reason"]


async def _read_form(request: Request) -> FormState:
    return FormState({name: value for name, value in (await request.form()).items() if isinstance(value, str)})


SubmittedForm = Annotated[FormState, Depends(_read_form)]
"""The text fields of a POST. Declare it after the principal, so that the body is read only for a valid token."""


def build_redirect(location: str, message: str = "") -> Response:
    """`app.js` opens `location` and shows `message` there, so that a reload does not repeat the POST."""
    return JSONResponse({"location": location, "message": message}, headers=SECURITY_HEADERS)
