"""Periodic tasks that the leading worker runs."""
