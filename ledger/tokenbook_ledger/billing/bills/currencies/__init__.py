"""Determines the currency of a file's amounts, and converts them to US dollars."""
