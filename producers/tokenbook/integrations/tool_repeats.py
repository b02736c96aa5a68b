"""Counts a run's identical tool calls. It keeps only hashes, which never leave the process."""

import json
from contextlib import suppress

MAX_COUNTED_CALLS = 1024
MAX_HASHED_CHARS = 65_536
"""Of a longer string, only the length and both ends are compared."""
MAX_HASHED_VALUES = 1024
"""Arguments with more values are not compared. Each 1,024 characters of a string count as a value."""
_END_CHARS = MAX_HASHED_CHARS // 2
_KEY_TYPES = frozenset((str,))


class ToolCallCounter:
    __slots__ = ("_counts",)

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def count_call(self, name: str, arguments: object) -> int:
        """Return how many times the call has been made, or 1 if its `arguments` cannot be compared.

        `arguments` are JSON values or JSON text. The least recent call is evicted beyond `MAX_COUNTED_CALLS`.
        """
        if (key := _hash_call(name, arguments)) is None:
            return 1
        self._counts[key] = count = self._counts.pop(key, 0) + 1
        if len(self._counts) > MAX_COUNTED_CALLS:
            with suppress(RuntimeError, KeyError):  # a parallel tool's thread changed the dict
                del self._counts[next(iter(self._counts))]
        return count


def _hash_call(name: str, arguments: object) -> int | None:
    """The order of an object's keys does not matter. No method of an application's object is called."""
    if isinstance(arguments, str) and len(arguments) <= MAX_HASHED_CHARS:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    parts: list[object] = [name]
    pending, remaining_count = [arguments], MAX_HASHED_VALUES
    while pending:
        value = pending.pop()
        if type(value) is str:
            remaining_count -= min(len(value), MAX_HASHED_CHARS) // 1024
            parts.append(
                value if len(value) <= MAX_HASHED_CHARS else (len(value), value[:_END_CHARS], value[-_END_CHARS:])
            )
        elif type(value) is dict and len(value) <= remaining_count and _KEY_TYPES.issuperset(map(type, value)):
            remaining_count -= len(value)
            keys = sorted(value)
            parts.append((dict, *keys))
            pending += map(value.get, keys)
        elif type(value) is list and len(value) <= remaining_count:
            remaining_count -= len(value)
            parts.append((list, len(value)))
            pending += value
        elif value is None or type(value) in (bool, int, float):
            parts.append((value, value == -1))  # `hash(-1)` equals `hash(-2)`
        else:
            return None
        if remaining_count < 0:
            return None
    return hash(tuple(parts))
