"""The time of a command that starts its own console, beside the floor that the interpreter and the engine set.

    python -m benchmarks.startup [--rounds 9]

Each row is a new process on a data directory with 1,000 events, timed from its start to its exit. The rows take turns.
A first, untimed round writes the bytecode caches. The engine loads its tables on other threads, so CPU time exceeds
wall time on an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_console.local.ledger import open_ledger, prepare_ledger

_EVENT_COUNT = 1000
_IMPORT_ENGINE = "import sys; sys.modules['pyarrow'] = None; import chdb"  # as the command imports it
_OPEN_DIRECTORY = """
import pathlib, sys
from tokenbook_ledger.storage.engine import start_engine_in_background
with start_engine_in_background(pathlib.Path(sys.argv[1])):
    {statement}
"""


def create_ledger(directory: DataDirectory) -> None:
    with closing(open_ledger(directory, None)) as db:
        prepare_ledger(db)
        store_usage_events(db, [make_usage_event(tenant=f"tenant-{index % 20}") for index in range(_EVENT_COUNT)])


def build_commands(directory: DataDirectory) -> dict[str, list[str]]:
    """Map each row's label to the arguments of the interpreter."""
    engine_path = str(directory.clickhouse_directory)
    import_libraries = "import clickhouse_connect, fastapi, httpx2, typer, uvicorn"
    commands = {
        "Floor: the interpreter": ["-c", "pass"],
        "Floor: loading the engine": ["-c", _IMPORT_ENGINE],
        "Floor: opening the directory": ["-c", _OPEN_DIRECTORY.format(statement="pass"), engine_path],
        "The same, with the libraries": ["-c", _OPEN_DIRECTORY.format(statement=import_libraries), engine_path],
    }
    for arguments in (["sql", "SELECT 1"], ["report"], ["runs"], ["tokens", "list"], ["rates", "list"]):
        commands[f"tokenbook {' '.join(arguments)}"] = [
            "-m",
            "tokenbook_console",
            *arguments,
            f"--data={directory.path}",
        ]
    return commands


def measure_process(arguments: list[str]) -> tuple[float, float]:
    """Return the wall seconds and the CPU seconds."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started_at = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - started_at
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return wall_seconds, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    round_count = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as path:
        create_ledger(directory := DataDirectory(Path(path)))
        commands = build_commands(directory)
        _, *rounds = [list(map(measure_process, commands.values())) for _ in range(round_count + 1)]
    print("| Process | Wall seconds, median (range) | CPU seconds, median |\n|---|---|---|")
    for label, samples in zip(commands, zip(*rounds, strict=True), strict=True):
        wall, cpu = zip(*samples, strict=True)
        print(f"| {label} | {median(wall):.2f} ({min(wall):.2f} to {max(wall):.2f}) | {median(cpu):.2f} |")


if __name__ == "__main__":
    main()
