from os import urandom
from time import gmtime, strftime, time_ns

_UUID_VARIANT_DIGITS = {digit: "89ab"[index % 4] for index, digit in enumerate("0123456789abcdef")}
_MILLISECOND_SUFFIXES = tuple(f".{millisecond:03d}Z" for millisecond in range(1000))
_last_second = (0, "")


def generate_id() -> str:
    """Return a UUID4. It uses no process state, so a fork, a restored snapshot or `random.seed` cannot repeat an id."""
    digits = urandom(16).hex()
    variant = _UUID_VARIANT_DIGITS[digits[16]]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


def format_current_time() -> str:
    """Return the time in RFC 3339 format, in UTC with millisecond precision."""
    global _last_second
    second, millisecond = divmod(time_ns() // 1_000_000, 1000)
    cached = _last_second
    if cached[0] != second:
        cached = _last_second = (second, strftime("%Y-%m-%dT%H:%M:%S", gmtime(second)))
    return cached[1] + _MILLISECOND_SUFFIXES[millisecond]
