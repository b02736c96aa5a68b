"""Parses uploaded CSV, JSON and Parquet files, with their number and date formats."""
