"""Grants parts of each budget to the processes that enforce it."""
