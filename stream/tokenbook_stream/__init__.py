"""The Faust app, which consumes usage events and calls the ledger. Start with `app.py`."""
