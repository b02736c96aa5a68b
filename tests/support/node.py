"""Runs the scripts in `tests/node`, which use the real Node.js SDKs."""

import fcntl
import os
import subprocess

from tests.support.prerequisites import REPOSITORY_ROOT, require_programs

NODE_DIRECTORY = REPOSITORY_ROOT / "tests" / "node"


def install_packages():
    """Install the packages once for all xdist workers, and again after `package.json` changes."""
    require_programs("node", "npm")
    manifest, marker = NODE_DIRECTORY / "package.json", NODE_DIRECTORY / "node_modules" / ".installed.json"
    with manifest.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists() or marker.read_bytes() != manifest.read_bytes():
            options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
            subprocess.run(["npm", "install", *options], cwd=NODE_DIRECTORY, check=True, timeout=200)
            marker.write_bytes(manifest.read_bytes())


def run_node_script(name, *arguments, environment=None):
    """Return the standard output of `tests/node/<name>`."""
    install_packages()
    command = ["node", NODE_DIRECTORY / name, *arguments]
    result = subprocess.run(command, env=os.environ | (environment or {}), capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout
