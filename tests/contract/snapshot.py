"""Reads, compares and rewrites `snapshots/<area>.json`, which maps case names to expected values."""

import json
import os
from difflib import unified_diff
from pathlib import Path

import pytest

UPDATE_VARIABLE = "TOKENBOOK_TEST_UPDATE_SNAPSHOTS"
SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"
MAX_INLINE_LENGTH = 200


def assert_snapshot(case_id, actual):
    """`case_id` is `<area>.<name>`. Key order is ignored; `1`, `1.0` and `true` all differ."""
    area, name = case_id.split(".")
    snapshots = _load_snapshots(area)
    if os.environ.get(UPDATE_VARIABLE):
        _save_snapshots(area, snapshots | {name: actual})
    elif name not in snapshots:
        pytest.fail(f"{area}.json has no snapshot {name!r}. Set {UPDATE_VARIABLE}=1 to write it.", pytrace=False)
    elif difference := "\n".join(
        unified_diff(_format_lines(snapshots[name]), _format_lines(actual), "expected", "actual", lineterm="")
    ):
        pytest.fail(f"{case_id} changed. Set {UPDATE_VARIABLE}=1 to accept the change.\n{difference}", pytrace=False)


def assert_no_stale_snapshots(area, names):
    """Fails if the area's file has a snapshot that is not in `names`. An update deletes that snapshot."""
    snapshots = _load_snapshots(area)
    if os.environ.get(UPDATE_VARIABLE):
        _save_snapshots(area, {name: value for name, value in snapshots.items() if name in names})
    else:
        assert sorted(snapshots.keys() - set(names)) == []


def _load_snapshots(area):
    path = SNAPSHOT_DIRECTORY / f"{area}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def _save_snapshots(area, snapshots):
    (SNAPSHOT_DIRECTORY / f"{area}.json").write_text(f"{_format_compact(snapshots)}\n", "utf-8")


def _format_lines(value):
    return json.dumps(value, indent=1, sort_keys=True).splitlines()


def _format_compact(value, depth=0):
    """Writes a short value, or a nested object that contains no other object, on one line."""
    inline = json.dumps(value, sort_keys=True, ensure_ascii=False)
    is_flat_object = isinstance(value, dict) and depth > 1 and '": {' not in inline and '": [{' not in inline
    if not isinstance(value, dict | list) or (depth and len(inline) <= MAX_INLINE_LENGTH) or is_flat_object:
        return inline
    if isinstance(value, dict):
        brackets = "{}"
        items = [f"{json.dumps(key)}: {_format_compact(value[key], depth + 1)}" for key in sorted(value)]
    else:
        brackets, items = "[]", [_format_compact(item, depth + 1) for item in value]
    body = ",\n".join(f"{' ' * (depth + 1)}{item}" for item in items)
    return f"{brackets[0]}\n{body}\n{' ' * depth}{brackets[1]}"
