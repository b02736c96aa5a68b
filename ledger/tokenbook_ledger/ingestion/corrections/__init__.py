"""The timeline of retags and erasures, and its effect on rows. `tokenbook_ledger.corrections` appends to it."""
