"""Data that an earlier release wrote opens in this one with the same results.

These files use only the CLI, the HTTP API and the SQL views, so that they do not depend on the names of modules.
"""
