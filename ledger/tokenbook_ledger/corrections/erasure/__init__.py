"""Removes a user's identifiers from every table. Start with `sweep`."""
