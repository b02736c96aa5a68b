"""Applies, compares and previews rate cards, and re-prices stored events."""
