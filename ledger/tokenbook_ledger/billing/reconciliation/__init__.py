"""Compares bills with metered cost, and splits the difference into causes."""
