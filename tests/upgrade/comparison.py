"""Compares two releases' responses. The newer one may add fields and reword messages, but may change no value."""

CLOCK_FIELDS = {"data_through", "evaluated_at", "resets_at"}
MESSAGE_FIELDS = {"detail", "next_step", "notes", "problems"}
MISSING = "<missing>"


def find_differences(expected, actual):
    """Return `{path: (expected value, actual value)}` for each value of `expected` that `actual` lacks or changes."""
    actual_values = dict(flatten_response(actual))
    return {
        path: (value, actual_values.get(path, MISSING))
        for path, value in flatten_response(expected)
        if value != actual_values.get(path, MISSING)
    }


def flatten_response(value, path=""):
    """Yield `(path, value)` for each scalar, and for the length of each list."""
    if isinstance(value, dict):
        for name in value.keys() - CLOCK_FIELDS - MESSAGE_FIELDS:
            yield from flatten_response(value[name], f"{path}.{name}")
    elif isinstance(value, list):
        items = [item for item in value if not is_ignored_item(path, item)]
        yield f"{path}.length", len(items)
        if not path.endswith(".partial_reasons"):  # messages, so only their number is compared
            for index, item in enumerate(items):
                yield from flatten_response(item, f"{path}[{index}]")
    else:
        yield path, value


def is_ignored_item(path, item):
    """Built-in rules belong to a release. The stall alert can fire at start, since the fixture's data is old."""
    if path.endswith(".rules"):
        return item["name"].startswith("tokenbook-")
    return path.endswith(".active") and item["rule"] == "tokenbook-pipeline-stalled"
