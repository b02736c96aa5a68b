"""Snapshot tests of the HTTP API, the CLI's parameters and the stored documents.

To rewrite the snapshots of the selected tests, then review the diff:

    TOKENBOOK_TEST_UPDATE_SNAPSHOTS=1 pytest tests/contract -k bills
"""
