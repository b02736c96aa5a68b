"""No text I/O may depend on the locale."""

import ast
import os
import re
import subprocess
import sys

import pytest

from tests.support.prerequisites import REPOSITORY_ROOT

SOURCE_DIRECTORIES = ("schemas", "producers", "ledger", "stream", "console", "tools", "examples")
ASCII_ENVIRONMENTS = frozendict(
    locale={"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "LC_ALL": "C"}, streams={"PYTHONIOENCODING": "ascii"}
)
TEXT_FUNCTION_ENCODING_INDEXES = frozendict(read_text=0, write_text=1, TextIOWrapper=1, FileHandler=2)
TEMPORARY_FILE_FUNCTIONS = ("TemporaryFile", "NamedTemporaryFile", "SpooledTemporaryFile")
CANDIDATE_PATTERN = re.compile(rb"(open|read_text|write_text|Wrapper|Handler|File)\(|subprocess")


def uses_locale_encoding(call):
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    is_method = isinstance(call.func, ast.Attribute)
    name = call.func.attr if is_method else getattr(call.func, "id", "")
    if "encoding" in keywords:
        return False
    if name in TEXT_FUNCTION_ENCODING_INDEXES:
        return len(call.args) <= TEXT_FUNCTION_ENCODING_INDEXES[name]
    if name in ("open", "fdopen", *TEMPORARY_FILE_FUNCTIONS):
        mode_index = int(name == "fdopen" or (name == "open" and not is_method))
        mode = keywords.get("mode") or next(iter(call.args[mode_index:]), None)
        if mode is None:
            return name not in TEMPORARY_FILE_FUNCTIONS
        # `os.open` and `ZipFile.open` have no mode in this position.
        return isinstance(mode, ast.Constant) and set(str(mode.value)) <= set("rwxat+")
    return bool(keywords.keys() & {"text", "universal_newlines"}) and name in subprocess.__all__


def find_violations(source):
    return [
        node.lineno for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call) and uses_locale_encoding(node)
    ]


@pytest.mark.parametrize(
    "call", ["open(p)", "p.open('w')", "p.read_text()", "p.write_text(t)", "run(c, text=True)", "TemporaryFile('w+')"]
)
def test_the_check_finds_a_call_without_an_encoding(call):
    assert find_violations(call) == [1]
    assert find_violations(f"{call[:-1]}{', ' * (call[-2] != '(')}encoding='utf-8')") == []


def test_every_text_file_and_pipe_names_its_encoding():
    paths = [path for directory in SOURCE_DIRECTORIES for path in (REPOSITORY_ROOT / directory).rglob("*.py")]
    assert len(paths) > 100
    sources = {path: source for path in paths if CANDIDATE_PATTERN.search(source := path.read_bytes())}
    assert [f"{path}:{line}" for path, source in sources.items() for line in find_violations(source)] == []


@pytest.mark.parametrize("variables", ASCII_ENVIRONMENTS.values(), ids=ASCII_ENVIRONMENTS)
def test_a_rate_card_works_in_an_ascii_environment(cli, tmp_path, variables):
    card = tmp_path / "März.toml"
    card.write_text('name = "Zürich €"\n[[discount]]\nprovider = "openai"\npercent = 10\n', "utf-8")

    def run_command(*arguments):
        command = [sys.executable, "-m", "tokenbook_console", "rates", *arguments]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "Zürich €" in run_command("apply", card, "--reason", "Verträge")
    assert cli("rates", "list", "--format", "json").parse_json()["revisions"][-1]["reason"] == "Verträge"
