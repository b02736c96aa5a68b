"""Prints tables and progress."""
