"""Spend against each budget."""
