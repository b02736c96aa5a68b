"""Framework integrations that propagate tags and flush events."""
