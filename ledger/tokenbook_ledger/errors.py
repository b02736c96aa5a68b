class UserError(Exception):
    """An error that the user can correct. The CLI prints it and exits with status 2; the API responds with 400."""


class NotFound(UserError):
    """The requested resource does not exist. The API responds with 404."""


class Gone(UserError):
    """The request refers to data that the ledger no longer has. The API responds with 410."""


class Unavailable(UserError):
    """A server that the request needs is down. The API responds with 503, so that clients retry."""
