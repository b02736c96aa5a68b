import subprocess
import sys

import pytest

from tokenbook_console.cli.client import connect_api
from tokenbook_ledger.errors import UserError


def test_an_option_overrides_every_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENBOOK_DATA", str(tmp_path))
    with pytest.raises(UserError, match="must look like"), connect_api(None, "invalid-url", None):
        pass


def test_an_empty_variable_is_ignored(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_DATA", "")
    monkeypatch.setenv("TOKENBOOK_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("TOKENBOOK_TOKEN", "")
    with pytest.raises(UserError, match="Set TOKENBOOK_TOKEN"), connect_api(None, None, None):
        pass


def test_start_up_imports_no_slow_library():
    libraries = {"clickhouse_connect", "fastapi", "polars", "pydantic_settings"}
    script = "import sys; from tokenbook_console.cli.main import build_app; build_app();"
    script += f"print(sorted({libraries} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
