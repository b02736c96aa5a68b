"""Tests that need a program skip without it, and fail instead under CI."""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]


def require_programs(*names):
    missing = [name for name in names if not shutil.which(name)]
    if missing:
        skip_or_fail = pytest.fail if os.environ.get("CI") else pytest.skip
        skip_or_fail(f"needs {' and '.join(missing)} on PATH")


def require_shared_file(name):
    """Real recordings and bills belong to other projects, so they are stored outside the repository."""
    path = REPOSITORY_ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs third-party samples at ../shared/{name}")
    return path
