import sys

import pytest

from tokenbook.commands.run import main

RUN_COMMAND = [
    sys.executable,
    "-c",
    "import sys; from tokenbook.commands.run import main; sys.exit(main(sys.argv[1:]))",
]
APP_SCRIPT = f"""#!{sys.executable}
import subprocess, sys
import httpx2

body = {{"model": "gpt-4o", "choices": [], "usage": {{"prompt_tokens": 9, "completion_tokens": 2}}}}
client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json=body)))
client.post("http://gateway.test/v1/chat/completions", json={{"model": "gpt-4o", "messages": []}})
if sys.argv[1:] != ["child"]:
    subprocess.run([sys.executable, __file__, "child"], cwd="/", check=True)
    print(sys.argv[1:], sys.modules["sitecustomize"].OWNER, [entry for entry in sys.path if "startup" in entry])
    sys.exit(3)
"""


def test_a_console_script_and_its_children_are_metered_transparently(processes, events_api, tmp_path):
    script = tmp_path / "app"
    script.write_text(APP_SCRIPT)
    script.chmod(0o755)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWNER = 'host'")
    command = [*RUN_COMMAND, "--service", "batch", "--", script, "--service", "--"]
    env = {"PYTHONPATH": str(tmp_path / "site"), "TOKENBOOK_HOSTS": "gateway.test=openai"}
    result = processes.wait_for_exit(processes.spawn(*command, **env), status=3)
    assert (result.stdout, result.stderr) == ("['--service', '--'] host []\n", "")
    usage = [(event.service, event.provider, event.billed_input_tokens) for event in events_api.get_records()]
    assert usage == [("batch", "openai", 9)] * 2


def test_a_missing_program_is_named(processes, events_api):
    result = processes.wait_for_exit(processes.spawn(*RUN_COMMAND, "--", "app.py"), status=127)
    assert "try: tokenbook run -- python app.py" in result.stderr


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--"], "name a command"),
        (["--", "python-absent", "-uI", "app.py"], "-uI would skip the metering"),
        (["--url", "ledger.test", "--", "python-absent"], "URL must look like"),
    ],
)
def test_a_command_line_that_would_meter_nothing_is_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert message in capsys.readouterr().err
