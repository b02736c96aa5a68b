import subprocess
import sys
from importlib.metadata import version

import pytest


def run_launcher(setup_code, *arguments):
    script = f"import sys; {setup_code}; from tokenbook_console.launch import main; main()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("command", "extra"), [("report", "tokenbook[server]"), ("demo", "tokenbook[server,embedded]")]
)
def test_the_plain_install_names_the_extra_to_install(command, extra):
    result = run_launcher("sys.modules['typer'] = None", command)
    assert result.returncode == 2
    assert extra in result.stderr


def test_runs_after_faust_is_imported():
    result = run_launcher("import faust", "--version")
    assert (result.returncode, result.stdout.strip()) == (0, version("tokenbook")), result.stderr


def test_help_does_not_import_the_server():
    result = run_launcher("sys.modules['uvicorn'] = None", "up", "--help")
    assert result.returncode == 0, result.stderr
