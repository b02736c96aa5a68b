"""Tests that run the examples in the docs unmodified."""

import re

from tests.support.prerequisites import REPOSITORY_ROOT


def read_section(page, heading):
    """Return the text between `heading` and the next heading."""
    text = (REPOSITORY_ROOT / "docs" / page).read_text()
    return re.search(rf"^##+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", text, re.M | re.S)[1]


def read_code_blocks(page, heading, language="sql"):
    return re.findall(rf"^```{language}\n(.*?)^```", read_section(page, heading), re.M | re.S)


def read_sql_statements(page, heading):
    parts = (part.strip() for block in read_code_blocks(page, heading) for part in block.split(";\n"))
    return list(filter(None, parts))
