"""Pipeline status and verification of the aggregates."""
