"""The domain: pricing, storage, reports, billing, alerts and all SQL. No `__init__` here imports a submodule."""
