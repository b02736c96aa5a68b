"""Raises late alerts, for the past windows whose events were not stored when the evaluator measured them.

`runner` schedules the passes. In each, `writes` finds the minutes with new events, `progress` records the windows to
evaluate, `rules` and `budgets` find the breaches, and `late_alerts` reports those that have no alert yet.
"""
