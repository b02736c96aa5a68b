"""One module for each part of the dashboard, each with a `router`."""
