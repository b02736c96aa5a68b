"""Older ClickHouse engines for `ClickHouseServer`, each in a separate virtual environment.

To run any tests on one: `python -m tests.support.clickhouse_versions 26.3.0 tests/ledger/alerts`.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.clickhouse_server import ClickHouseServer
from tests.support.prerequisites import REPOSITORY_ROOT, require_programs

# Releases of `chdb-core`. The installed release is the newest tested one.
OLDER_VERSIONS = ("26.3.0", "26.7.3")
UNSUPPORTED_VERSION = "26.1.0"
_PYTHON = "python3.14"  # these releases have no wheel for Python 3.15


def install_engine(engine_version):
    """Return the interpreter of an environment that has this release of `chdb-core`."""
    require_programs(_PYTHON)
    uv = Path(sys.executable).with_name("uv")
    environment = REPOSITORY_ROOT / f".venv-chdb-{engine_version}"
    environment.mkdir(exist_ok=True)
    python = environment / "bin/python"
    packages = [f"chdb-core=={engine_version}", f"clickhouse-connect=={version('clickhouse-connect')}", "pyarrow"]
    with (environment / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in (
            ["venv", "--allow-existing", "--python", _PYTHON, environment],
            ["pip", "install", "--python", python, "--only-binary", ":all:", *packages],
        ):
            subprocess.run([uv, "--quiet", "--no-python-downloads", *arguments], check=True)
    return python


def run_pytest(server, arguments):
    """Run pytest in a subprocess whose ledger fixtures use `server`. Return the exit code."""
    environment = os.environ | {"TOKENBOOK_TEST_CLICKHOUSE": server.url}
    return subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=REPOSITORY_ROOT, env=environment).returncode


def main(engine_version, *arguments):
    with (
        tempfile.TemporaryDirectory() as directory,
        ClickHouseServer(directory, install_engine(engine_version)) as server,
    ):
        return run_pytest(server, arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
