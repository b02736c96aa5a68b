"""One module for each emitter whose records need more than the GenAI semantic conventions."""
