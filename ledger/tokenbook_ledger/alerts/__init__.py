"""Evaluates alert rules, stores alerts and sends them to channels."""
