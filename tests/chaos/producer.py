"""A metered service: `python -m tests.chaos.producer STATE_FILE SEED CALL_COUNT START_MINUTE INDEX PRODUCER_COUNT`.

It reports each call's start and end as the HTTP tap does. After a SIGKILL, it resumes with the next unstarted call.
"""

import sys
import time
from collections import deque
from pathlib import Path

import tokenbook
from tests.chaos.calls import FINISHED, FINISHING, IN_FLIGHT, STARTING, UNSTARTED, CallSequence, CallStateFile
from tokenbook import delivery

CONCURRENT_CALLS = 4
_POLL_INTERVAL_SECONDS = 0.02
_CALL_FRACTION_PER_POLL = 0.005  # of the calls left below the limit, so that calls continue throughout a fault


def main(path, seed, count, start_minute, producer_index, producer_count):
    calls, state_file = CallSequence(seed, count, start_minute), CallStateFile(path, count)
    states = state_file.states
    pending_indexes = deque(
        call_index for call_index in range(producer_index, count, producer_count) if states[call_index] == UNSTARTED
    )
    in_flight = deque()
    tokenbook.init(service="chaos")

    def begin_call(call_index):
        call = calls[call_index]
        states[call_index] = STARTING
        delivery.begin_call(call.start_fields)
        states[call_index] = IN_FLIGHT
        in_flight.append((call_index, call))

    def finish_oldest_call():
        call_index, call = in_flight.popleft()
        states[call_index] = FINISHING
        delivery.emit_event(call.start_fields | call.end_fields)
        states[call_index] = FINISHED

    def compute_batch_size():
        if state_file.call_limit == count:
            return len(pending_indexes)
        allowed_count = (state_file.call_limit - pending_indexes[0]) // producer_count
        return 1 + int(allowed_count * _CALL_FRACTION_PER_POLL) if allowed_count > 0 else 0

    while pending_indexes:
        for _ in range(compute_batch_size()):
            begin_call(pending_indexes.popleft())
            if len(in_flight) > CONCURRENT_CALLS:
                finish_oldest_call()
        time.sleep(_POLL_INTERVAL_SECONDS)
    while in_flight:
        finish_oldest_call()
    sys.exit(0 if tokenbook.flush(timeout=180) else "The journal was not shipped.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
