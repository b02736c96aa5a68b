"""Fetches bills from the providers' admin APIs."""
