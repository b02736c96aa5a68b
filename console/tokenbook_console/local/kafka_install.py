"""Checks the Java version, and downloads Apache Kafka with Maven into the user's cache directory."""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

from tokenbook_console.local.child import ChildProcess
from tokenbook_ledger.errors import UserError

MIN_JAVA_VERSION = 17

_POM_FILE = Path(__file__).with_name("kafka-pom.xml")
_log = logging.getLogger(__name__)


def ensure_kafka_jars() -> Path:
    """Return the directory of Kafka's jars, downloading them once. Raise `UserError` if Java or the download fails."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tokenbook"
    jar_directory = cache_directory / f"kafka-{hashlib.sha256(_POM_FILE.read_bytes()).hexdigest()[:12]}"
    _require_programs(needs_maven=not jar_directory.is_dir())
    if not jar_directory.is_dir():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with (cache_directory / "kafka.lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not jar_directory.is_dir():
                _download_jars(cache_directory / "kafka-download", jar_directory)
    return jar_directory


def _download_jars(staging_directory: Path, jar_directory: Path) -> None:
    _log.warning("Fetching Apache Kafka with Maven. This happens once.")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    shutil.copyfile(_POM_FILE, staging_directory / "pom.xml")
    # Without --update-snapshots, Maven caches a failed download for a day and does not retry.
    command = ["mvn", "--batch-mode", "--quiet", "--update-snapshots", "dependency:copy-dependencies"]
    maven = ChildProcess(command, staging_directory, staging_directory / "maven.log")
    if not maven.wait_for_success():
        hint = "Try again, or pass --kafka HOSTS to use your own."
        raise UserError(f"Maven could not fetch Apache Kafka. {hint}\n{maven.read_log_tail()}")
    (staging_directory / "jars").rename(jar_directory)
    shutil.rmtree(staging_directory)


def _require_programs(*, needs_maven: bool) -> None:
    missing_programs = []
    java_version = _detect_java_version()
    if java_version < MIN_JAVA_VERSION:
        version_note = f" (this is Java {java_version})" if java_version else ""
        missing_programs.append(f"Java {MIN_JAVA_VERSION} or newer{version_note}")
    if needs_maven and not shutil.which("mvn"):
        missing_programs.append("Maven")
    if missing_programs:
        raise UserError(
            f"Running Apache Kafka here needs {' and '.join(missing_programs)} on PATH. "
            "Install with `apt install default-jre-headless maven` or `brew install openjdk maven`, "
            "or pass --kafka HOSTS to use a Kafka that you already run."
        )


def _detect_java_version() -> int:
    """Return the major version, or 0 if there is no working Java."""
    if not shutil.which("java"):
        return 0
    banner = subprocess.run(
        ["java", "-version"], capture_output=True, encoding="utf-8", errors="replace", check=False
    ).stderr
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    return int(match[1]) if match else 0
