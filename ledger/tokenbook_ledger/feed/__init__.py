"""The event feed: an append-only log of the changes to `usage_events`, which its readers extend on demand."""
