"""Detects a full disk, from a file system's free space or from the error of a write."""

import errno
import os
import re
from pathlib import Path

from tokenbook_ledger.errors import Unavailable

MIN_FREE_BYTES = 16 * 2**20
"""Writes stop at this margin, so that those in progress can finish."""
FULL_DISK_CAUSE = "a full disk"
_MIN_FREE_INODES = 256
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_NO_SPACE_MESSAGE = re.compile(r"\(NOT_ENOUGH_SPACE\)|No space left on device|Dis[ck] quota exceeded")


class DiskFull(Unavailable):
    """A write is impossible until space is freed. The API responds with 503, which every sender retries."""


def describe_full_disk(directory: Path) -> str | None:
    """Return the problem and the next step if the file system of `directory` is full. It costs one system call."""
    stats = os.statvfs(directory)
    free_bytes = stats.f_bavail * stats.f_frsize
    if free_bytes < MIN_FREE_BYTES:
        shortage = f"{free_bytes // 2**20} MiB are free, and {MIN_FREE_BYTES // 2**20} MiB are required"
    elif stats.f_files and stats.f_favail < _MIN_FREE_INODES:  # btrfs reports no inodes
        shortage = f"{stats.f_favail} inodes are free, and {_MIN_FREE_INODES} are required"
    else:
        return None
    return f"The disk of the data directory is full: {shortage}. Free space on it, or enlarge it."


def require_free_space(directory: Path) -> None:
    """Raise `DiskFull` if the file system of `directory` is full."""
    if problem := describe_full_disk(directory):
        raise DiskFull(problem)


def is_disk_full_error(error: BaseException) -> bool:
    """`error` is from ClickHouse or from the operating system."""
    if isinstance(error, OSError):
        return error.errno in _NO_SPACE_ERRNOS
    return bool(_NO_SPACE_MESSAGE.search(str(error)))
