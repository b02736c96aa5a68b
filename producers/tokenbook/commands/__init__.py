"""The commands that work on the plain install."""
