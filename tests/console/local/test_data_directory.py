import pytest

from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_ledger.errors import UserError


def test_a_shared_directory_or_the_home_directory_is_not_made_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name, mode in (("home", 0o755), ("shared", 0o1777)):
        (path := tmp_path / name).mkdir()
        path.chmod(mode)
        with pytest.raises(UserError, match="other uses"), DataDirectory(path).acquire_lock():
            pass
        assert path.stat().st_mode & 0o7777 == mode
