"""The layering rule that import-linter cannot check: only the ledger has SQL."""

import re

import pytest

from tests.support.prerequisites import REPOSITORY_ROOT

DATABASE_ACCESS = re.compile(
    r"\b(SELECT|INSERT INTO|ALTER TABLE) |\.(query_rows|query_value|query_frame|insert_rows)\(|\bdb\.(execute|insert)\("
)


def find_database_access(package):
    return [path.name for path in (REPOSITORY_ROOT / package).rglob("*.py") if DATABASE_ACCESS.search(path.read_text())]


@pytest.mark.parametrize("package", ["producers", "stream", "console"])
def test_only_the_ledger_accesses_the_database(package):
    assert "totals.py" in find_database_access("ledger")
    assert find_database_access(package) == []
