"""The limits that bound the memory of one request. Two bytes of a body can decode to hundreds of bytes of objects."""

from tokenbook_ledger.errors import UserError

MAX_BODY_BYTES = 64 * 1024 * 1024
MAX_RECORDS = 100_000
MAX_GROUPS = 200_000
MAX_FIELDS = 3_000_000
MAX_JSON_OBJECTS = 3_000_000
MAX_RECORD_FIELDS = 200_000
MAX_RESOURCE_ATTRIBUTES = 1000
MAX_VALUE_CHARS = 1024 * 1024  # a longer string is truncated
MAX_EVENT_BYTES = 128 * 1024 * 1024


class RequestTooLarge(UserError):
    def __init__(self, limit: int, description: str) -> None:
        super().__init__(f"The body has more than {limit:,} {description}. Send it in smaller batches.")


class Quota:
    """Counts one kind of item in a request. `description` names the items in the error."""

    def __init__(self, limit: int, description: str) -> None:
        self.remaining = self._limit = limit
        self._description = description

    def consume_items(self, count: int = 1) -> None:
        self.remaining -= count
        if self.remaining < 0:
            raise RequestTooLarge(self._limit, self._description)


class RequestQuotas:
    """The quotas that decoding consumes. `record_description` is `spans` or `log records`."""

    def __init__(self, record_description: str) -> None:
        self.groups = Quota(MAX_GROUPS, "resources and scopes")
        self.records = Quota(MAX_RECORDS, record_description)
        self.fields = Quota(MAX_FIELDS, "attributes, span events and other fields")


def create_event_quota() -> Quota:
    return Quota(MAX_EVENT_BYTES, "bytes of events and labels")


def create_record_quota() -> Quota:
    return Quota(MAX_RECORD_FIELDS, "fields in one record")
