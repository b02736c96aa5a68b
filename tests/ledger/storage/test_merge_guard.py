import subprocess
import sys

import pytest

from tests.support.small_disk import mount_small_disk


@pytest.mark.slow
def test_a_merge_and_an_insert_that_run_out_of_space_lose_and_double_no_row(tmp_path):
    with mount_small_disk(tmp_path / "disk", 64) as disk:
        command = [*disk.command_prefix, sys.executable, "-m", "tests.ledger.storage.full_disk_program", disk.path]
        result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    expected = ["lifetime 30", "refused True", "rows 2", "refused True", "rows 2", "rows 3"]
    assert result.stdout.splitlines() == expected, result.stderr
    assert result.stderr.count("truncated a part of wide") == 2
