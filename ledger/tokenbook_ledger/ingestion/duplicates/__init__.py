"""Counts a call once when several observers record it: a service's tap, a proxy's tap, spans and log events.

`call_ids` and `span_search` find the timestamps of rows that may be duplicates. `rows` loads them, `records` reduces
them to what `rules` compare, and `matching` pairs them. `merging` builds the rows to write, and `deduplicator` runs it.
"""
