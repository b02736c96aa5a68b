"""Validates, deduplicates, prices and writes records from Kafka."""
