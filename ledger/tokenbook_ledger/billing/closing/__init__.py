"""Closes a month: allocates invoices to tenants and stores the statement."""
