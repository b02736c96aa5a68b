"""Writes and reads the fixture's files: the data directory with the journal, and the expected responses."""

import json
import lzma
import os
import tarfile
from pathlib import Path

ARCHIVE_FILE = Path(__file__).parent / "fixtures/c6683ea.tar.xz"
EXPECTED_FILE = ARCHIVE_FILE.with_name("c6683ea.expected.json.xz")
# The broker's own logs contain absolute paths, and no release reads them.
EXCLUDED_FILES = {"data/kafka/kafka.log", "data/kafka/kafka.log.previous"}


def write_expected(expected):
    EXPECTED_FILE.write_bytes(lzma.compress(json.dumps(expected, indent=1).encode()))


def read_expected():
    return json.loads(lzma.decompress(EXPECTED_FILE.read_bytes()))


def write_archive(directory):
    with tarfile.open(ARCHIVE_FILE, "w:xz") as archive:
        for name in ("data", "journal"):
            archive.add(directory / name, name, filter=filter_member)


def filter_member(member):
    return None if member.name in EXCLUDED_FILES else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def extract_archive(directory):
    """Extract the fixture. The journal's directory name ends in its writer's user id, so rename it for this user."""
    with tarfile.open(ARCHIVE_FILE) as archive:
        archive.extractall(directory)
    [journal_directory] = (directory / "journal").iterdir()
    destination_hash = journal_directory.name.partition("-")[0]
    journal_directory.rename(journal_directory.with_name(f"{destination_hash}-{os.geteuid()}"))
