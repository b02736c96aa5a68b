"""Estimates costs before usage is reported: `estimate` for a design, and `Pricer` for a service's calls."""

lazy from tokenbook_console.estimate.design import estimate
lazy from tokenbook_console.estimate.pricer import Pricer

__all__ = ["Pricer", "estimate"]
