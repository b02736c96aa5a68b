"""Kills every component of the pipeline while events flow, then audits the ledger. Run it: `python -m tests.chaos`."""
