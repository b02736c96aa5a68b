"""The web dashboard: server-rendered pages that use the same queries as the API."""
