import re
import shlex
import subprocess
import sys
from decimal import Decimal

import pytest

from tests.support.prerequisites import REPOSITORY_ROOT
from tests.support.processes import wait_until
from tokenbook_console.demo.provider import FakeProvider

README = (REPOSITORY_ROOT / "README.md").read_text()


def test_the_first_example_and_the_commands_after_it_work(stack, builtin_broker, topic, monkeypatch):
    program, commands = re.search(r"```python\n(.*?)```.*?```sh\n(.*?)```", README, re.DOTALL).groups()
    monkeypatch.setenv("TOKENBOOK_KAFKA", builtin_broker.servers)
    monkeypatch.setenv("TOKENBOOK_TOPIC", topic)
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    with FakeProvider() as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("TOKENBOOK_HOSTS", f"{provider.url.removeprefix('http://')}=openai")
        subprocess.run([sys.executable, "-c", program], check=True)
        (provider_entry,) = provider.ledger
    wait_until(lambda: stack.get_usage_total()["calls"])
    assert Decimal(stack.get_usage_total(tenant="acme")["billed_cost_usd"]) == provider_entry.cost_usd
    expected_phrases = ["help-center", "generate", "gpt-5.4-mini", "The probe was stored"]
    for command, phrase in zip(commands.splitlines(), expected_phrases, strict=True):
        result = stack.run_cli(*shlex.split(command)[1:])
        assert (result.exit_code, phrase in result.stdout) == (0, True), result


@pytest.mark.parametrize(
    "page",
    [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))],
    ids=lambda page: page.name,
)
def test_every_link_resolves_to_a_file_and_heading(page):
    broken_links = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
        anchors = {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}
        if not target.exists() or anchor not in anchors:
            broken_links.append(f"{file}#{anchor}")
    assert broken_links == []
