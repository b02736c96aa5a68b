"""Logs metering failures, with a rate limit and without request or response content."""

import logging
import sys
import time
from contextlib import suppress

LOG_INTERVAL_SECONDS = 60.0

log = logging.getLogger("tokenbook")
_logged_at: dict[str, float] = {}


def report_exception(operation: str) -> None:
    """Log the type and location of the exception being handled, but not its message, which may hold a prompt or key."""
    error_class, _, traceback = sys.exc_info()
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    location = f"{traceback.tb_frame.f_code.co_filename}:{traceback.tb_lineno}" if traceback else "an unknown line"
    error_name = error_class.__name__ if error_class else "an error"
    log_warning(operation, "metering failed in %s: %s at %s", operation, error_name, location)


def log_warning(subject: str, message: str, *args: object) -> None:
    """Log at most once a minute for each `subject`, which must come from a fixed set. Never raises."""
    now = time.monotonic()
    if now - _logged_at.get(subject, -LOG_INTERVAL_SECONDS) >= LOG_INTERVAL_SECONDS:
        _logged_at[subject] = now
        with suppress(Exception):
            log.warning("tokenbook: " + message, *args)
