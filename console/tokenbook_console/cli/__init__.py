"""The `tokenbook` command. Modules here import little at the top, so that it starts quickly."""
