"""Prompt segment shares, cost per answer and advice."""
