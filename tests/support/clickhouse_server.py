"""ClickHouse's HTTP interface over chDB on disk, in a process that tests can stop and kill.

It enforces the request size limits of a server behind nginx. It checks no password, keeps no sessions, and neither
streams nor compresses responses. It cannot hold data in replicated tables: the embedded engine has no interserver port,
so they stay read-only.
"""

import sys
import time
from pathlib import Path

from tests.support.prerequisites import REPOSITORY_ROOT
from tokenbook_console.local.child import ChildProcess
from tokenbook_console.local.ports import LOOPBACK, find_free_port

ACCESS_CONTROL_CONFIG = """<clickhouse>
<backups><allowed_path>{directory}/backups</allowed_path></backups>
<access_control_path>{directory}/access</access_control_path>
<access_control_improvements><allow_impersonate_user>true</allow_impersonate_user></access_control_improvements>
<users_config>{directory}/config.xml</users_config>
<profiles><default/></profiles>
<users><default><password/><profile>default</profile><access_management>1</access_management></default></users>
</clickhouse>"""


def write_access_control_config(directory):
    """Write a server configuration with SQL-managed users, and return its path."""
    path = directory / "config.xml"
    path.write_text(ACCESS_CONTROL_CONFIG.format(directory=directory))
    return path


class ClickHouseServer:
    """`start()` after `stop()` or `kill()` serves the same data at the same `url`.

    `python` selects the interpreter, and with it the engine version. With `config_file`, each request runs with the
    grants and settings of the user in its URL.
    """

    def __init__(self, directory, python=sys.executable, config_file=None):
        self._python = python
        self._config_file = config_file
        self.directory = Path(directory).absolute()
        self.port = find_free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self._child = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def pid(self):
        return self._child.pid

    @property
    def is_alive(self):
        return self._child is not None and self._child.is_alive

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        log = self.directory / "server.log"
        log.write_text("")
        arguments = [self.directory / "data", self.port, *filter(None, [self._config_file])]
        self._child = ChildProcess(
            [str(self._python), "-m", "tests.support.clickhouse_http", *map(str, arguments)], REPOSITORY_ROOT, log
        )
        while b"serving" not in log.read_bytes():
            assert self._child.is_alive, self._child.read_log_tail()
            time.sleep(0.02)

    def stop(self):
        if self._child:
            self._child.stop(20)

    def kill(self):
        if self._child:
            self._child.kill()
