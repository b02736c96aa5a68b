"""Reads bills from files and admin APIs, and stores their lines."""
