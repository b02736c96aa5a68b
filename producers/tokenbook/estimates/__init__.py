"""Estimates before and during a call: context window fit, limits on requests and runs, and running cost.

The producer holds no prices. Dollars and context windows come from a `Pricer` that the user passes in. Only
`limit_run` has a default.
"""

in_use = False
"""Set once the process creates a `Limit`, `RunLimit` or `RunningCost`. Until then, the tap skips all estimates."""
