"""What people use: queries, the HTTP API, the CLI and the local stack."""
