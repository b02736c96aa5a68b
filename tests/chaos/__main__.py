import argparse
import logging
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.chaos.audit import VIEWS
from tests.chaos.faults import schedule_faults
from tests.chaos.run import run_chaos
from tokenbook_ledger.storage.rollups import ROLLUPS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=sys.modules[__package__].__doc__)
    parser.add_argument("--events", type=parse_positive_int, default=1_000_000)
    parser.add_argument("--faults", type=parse_positive_int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--commit-first", action="store_true", help="commit before storing, so that the audit fails")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("TOKENBOOK_")]:
        del os.environ[name]
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rounds = schedule_faults(options.seed, options.faults)
    started_at = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tokenbook-chaos-") as temp_directory:
        directory, report_progress = Path(temp_directory), partial(print, flush=True)
        try:
            result = run_chaos(
                directory,
                options.seed,
                options.events,
                rounds,
                sealed_rollups=ROLLUPS,
                commit_first=options.commit_first,
                report_progress=report_progress,
            )
        except AssertionError as error:
            for log_file in sorted(directory.glob("*.log")):
                print(f"--- {log_file.name}", *log_file.read_text().splitlines()[-15:], sep="\n")
            sys.exit(f"FAILED. {error}")
    seconds = time.monotonic() - started_at
    fault_counts = Counter(fault.kind.name for faults in rounds for fault in faults)
    print(f"\n{options.faults} faults in {seconds:.0f} s, seed {options.seed}:")
    print("  " + ", ".join(f"{name} {count}" for name, count in sorted(fault_counts.items())))
    print(
        f"{result.finished_count:,} finished calls and {result.interrupted_count:,} interrupted by a SIGKILL"
        f" cost ${result.cost}."
    )
    print(f"{result.rewritten_row_count:,} rows were rewritten, {result.part_count:,} parts unmerged.")
    print("Sealed periods: " + ", ".join(f"{name} {count}" for name, count in result.seal_counts.items()))
    print(f"{result.lost_count:,} lost, {result.duplicate_count:,} duplicated, {result.mismatch_count:,} mismatched.")
    for problem in result.problems:
        print(problem)
    if not result.passed:
        sys.exit("FAILED.")
    print(f"PASSED: {', '.join(VIEWS)}, the API and the feed match the producers' call states exactly.")


def parse_positive_int(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


if __name__ == "__main__":
    main()
