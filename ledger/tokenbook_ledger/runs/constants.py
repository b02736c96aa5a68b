"""The names and limits of a query of runs. The CLI imports them at start-up, so this loads no database client."""

from datetime import timedelta
from typing import Literal

type RunUnit = Literal["run", "session"]
type RunSortKey = Literal["cost", "calls"]
type RunOrderKey = RunSortKey | Literal["start"]
"""The dashboard can also sort by the time of the first call."""

RUN_LABELS = ("agent", "workflow", "prompt_version")
LABEL_FILTERS = frozendict({f"run_{label}": label for label in RUN_LABELS})
"""The filters on a run's own labels. Any other filter selects the runs that have a matching call."""
OPTION_NAMES = ("unit", "sort", "offset", "min_cost_usd", "min_calls")
PERCENTILES = (50, 95, 99)
DEFAULT_LIMIT = 50
MAX_ROWS = 100_000
GAP_MARGIN = timedelta(minutes=10)
"""A record that was lost this long before a run's first stored call, or after its last, may belong to the run."""
