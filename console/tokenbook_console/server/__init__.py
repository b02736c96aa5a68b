"""Assembles and runs the FastAPI app."""
