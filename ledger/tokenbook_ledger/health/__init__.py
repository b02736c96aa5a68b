"""The health model: evidence about each hop of the pipeline, and the pure rules that assess it."""
