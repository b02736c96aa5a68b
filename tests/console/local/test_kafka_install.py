import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenbook_console.local.kafka_install import ensure_kafka_jars
from tokenbook_ledger.errors import UserError

JAVA_SCRIPT = "echo 'openjdk version \"{}\"' >&2"


@pytest.fixture
def write_program(tmp_path, monkeypatch):
    """Return a function that writes a script to an otherwise empty PATH. The cache is empty too."""
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def write_script(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\nPATH='{path}'\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return write_script


@pytest.mark.parametrize(
    ("java_version", "expected_programs"),
    [
        (None, "Java 17 or newer and Maven"),
        ("1.8.0_402", "Java 17 or newer (this is Java 8) and Maven"),
        ("21.0.1", "Maven"),
    ],
)
def test_one_error_lists_the_missing_programs(write_program, java_version, expected_programs):
    if java_version:
        write_program("java", JAVA_SCRIPT.format(java_version))
    with pytest.raises(UserError, match=f"needs {re.escape(expected_programs)} on PATH.*--kafka"):
        ensure_kafka_jars()


def test_a_failed_download_is_discarded_and_concurrent_callers_share_one_retry(write_program, tmp_path):
    write_program("java", JAVA_SCRIPT.format("17.0.15"))
    write_program("mvn", "mkdir jars; touch jars/half.jar; echo no route to the repository; exit 1")
    with pytest.raises(UserError, match="no route to the repository"):
        ensure_kafka_jars()

    write_program("mvn", f"echo run >> '{tmp_path}/runs'; mkdir jars; sleep 0.2; touch jars/whole.jar")
    with ThreadPoolExecutor(3) as pool:
        [jars] = set(pool.map(lambda _: ensure_kafka_jars(), range(3)))
    assert os.listdir(jars) == ["whole.jar"]
    assert (tmp_path / "runs").read_text() == "run\n"

    (tmp_path / "mvn").unlink()
    assert ensure_kafka_jars() == jars
