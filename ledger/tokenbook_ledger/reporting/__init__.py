"""Usage queries, completeness, forecasts and exports."""
