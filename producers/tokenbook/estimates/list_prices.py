"""Loads the default pricer through an entry point, because the producer does not depend on the ledger's packages."""

from importlib.metadata import entry_points
from threading import Lock

from tokenbook.estimates.preflight import Pricer

_ENTRY_POINT_GROUP = "tokenbook.pricers"
_ENTRY_POINT_NAME = "list-prices"

_pricer: Pricer | None = None
_lock = Lock()


def load_list_pricer() -> Pricer:
    """Load the prices once in a process. Raises `ImportError` if the `prices` extra is not installed."""
    global _pricer
    if _pricer is None:
        with _lock:
            _pricer = _pricer or _create_pricer()
    return _pricer


def _create_pricer() -> Pricer:
    try:
        pricer: Pricer = entry_points(group=_ENTRY_POINT_GROUP)[_ENTRY_POINT_NAME].load()()
    except (ImportError, KeyError) as error:
        raise ImportError(
            "max_usd needs the list prices. Install tokenbook[prices] (in a checkout, pip install '.[prices]'),"
            " or pass pricer="
        ) from error
    return pricer
