"""Converts the spans and log records of OTLP/HTTP requests to usage events. Start with `requests.py`."""
