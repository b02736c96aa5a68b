"""Prices events under the timeline of rate cards."""
