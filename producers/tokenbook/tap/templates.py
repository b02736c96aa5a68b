"""Computes once what the requests to one route have in common when they differ only in their prompt."""

from tokenbook.delivery.frames import encode_json
from tokenbook.dialects import request
from tokenbook.dialects.routes import Route
from tokenbook.dialects.values import EventFields, Json, to_label
from tokenbook.tap.guard import call_safely

MAX_TEMPLATES = 128
MAX_KEY_BYTES = 8192
_AWS_PROVIDER_SUFFIXES = ("aws", ".amazonaws.com")

_templates: dict[tuple[int, str | None, bytes], Template] = {}
_last_labels: tuple[EventFields, str] = ({}, "")


class Template:
    """A pure function of its arguments. Calls share it, so they must not modify `settings` or `fields`."""

    def __init__(self, route: Route, biller: str | None, settings: Json) -> None:
        self.route = route  # keeps `id(route)` from being reused while it is in a key
        self.settings = settings
        self.body_model = to_label(settings.get("model"))
        self.is_aws = route.dialect.is_bedrock or route.provider.endswith(_AWS_PROVIDER_SUFFIXES)
        is_basic = request.BASIC_SETTING_KEYS.issuperset(settings)
        self.metadata = None if is_basic else request.extract_metadata(settings)
        model = route.model or self.body_model
        fields: EventFields = {"fixed_ts": True, "provider": biller or route.provider, "operation": route.operation}
        fields["model"] = model or ""
        if model:
            fields["requested_model"] = model
        if route.streamed or settings.get("stream") is True:
            fields["streamed"] = True
        if route.region:
            fields["region"] = route.region
        if not is_basic:
            request.add_completion_window(fields, settings)
            if effort := call_safely(request.extract_effort, settings):
                fields["effort"] = effort
        self.fields = fields
        self.is_deferrable = not (self.is_aws or "streamed" in fields)
        self._fields_json = encode_json(fields)[1:]

    def fill_event(self, event: EventFields, event_id: str, ts: str) -> str:
        """Add the fields of a new call to `event`, which has only labels, and return its JSON."""
        global _last_labels
        labels, labels_json = _last_labels
        if event != labels:
            labels_json = f"{encode_json(event)[1:-1]}," if event else ""
            _last_labels = ({**event, "tags": event["tags"].copy()} if "tags" in event else event.copy()), labels_json
        event |= self.fields
        event["event_id"] = event["call_id"] = event_id
        event["ts"] = ts
        return f'{{{labels_json}"event_id":"{event_id}","call_id":"{event_id}","ts":"{ts}",{self._fields_json}'


def find_template(route: Route, biller: str | None, body: bytes) -> Template:
    """`biller` replaces the route's provider in the event."""
    if stripped_body := request.strip_prompt(body):
        key = (id(route), biller, stripped_body) if len(stripped_body) <= MAX_KEY_BYTES else None
        if key and (template := _templates.get(key)):
            return template
        if (settings := request.parse_json_settings(stripped_body)) is not None:
            template = Template(route, biller, settings)
            if key:
                if len(_templates) >= MAX_TEMPLATES:
                    _templates.clear()
                _templates[key] = template
            return template
    return Template(route, biller, request.parse_settings(body))
