"""The API and the CLI on the `db` fixture's ledger, in this process."""

import json
import sys
from dataclasses import dataclass

import pytest
from fastapi.testclient import TestClient

from tokenbook_console.api.context import Services
from tokenbook_console.cli.main import main
from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_console.publisher import Publisher
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import serve_in_background
from tokenbook_ledger.access.tokens import TokenStore
from tokenbook_ledger.pricing.timeline import ensure_first_card

ADMIN_TOKEN = "dummy-admin-token"


def build_auth_headers(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def services(db, builtin_broker, topic):
    ensure_first_card(db)
    publisher = Publisher({"bootstrap.servers": builtin_broker.servers}, topic)
    yield Services(db, publisher, TokenStore(db, ADMIN_TOKEN))
    publisher.close()


@pytest.fixture
def api(services):
    """A client with the admin token. For another scope, pass `headers=build_auth_headers(token)`."""
    return TestClient(create_app(services), headers=build_auth_headers(ADMIN_TOKEN))


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    def parse_json(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)


@pytest.fixture
def cli(services, tmp_path, monkeypatch, capsys):
    """`cli("report", "--by", "tenant")` runs the command through the owner's socket."""
    data_directory = DataDirectory(tmp_path / "stack")
    monkeypatch.setenv("TOKENBOOK_DATA", str(data_directory.path))

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["tokenbook", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    app = create_app(services, for_owner=True)
    with data_directory.acquire_lock(), serve_in_background(app, data_directory.create_listener()):
        yield run_command
