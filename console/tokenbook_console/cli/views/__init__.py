"""Renders the ledger's results in a terminal."""
