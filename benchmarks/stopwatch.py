"""The timer and the report format of the consumers in `throughput`."""

import json
import time


class Stopwatch:
    """Measures the CPU of the whole process, including chDB's threads. Start it at the first record received."""

    def __init__(self) -> None:
        self._started: tuple[float, float] | None = None

    def start(self) -> None:
        """Calls after the first have no effect."""
        self._started = self._started or (time.process_time(), time.perf_counter())

    def print_report(self, event_count: int) -> None:
        """Call when the last insert is confirmed."""
        assert self._started
        cpu, wall = time.process_time() - self._started[0], time.perf_counter() - self._started[1]
        report = {"events": event_count, "cpu_seconds": round(cpu, 4), "wall_seconds": round(wall, 4)}
        print(json.dumps(report), flush=True)
