"""The components that run on one machine, for `tokenbook up` and `tokenbook demo`."""
