"""Gives the call of a span the labels of its ancestor spans, whichever requests they arrive in."""
