"""Provider bills: import, reconciliation against the ledger, and month-end closing."""
