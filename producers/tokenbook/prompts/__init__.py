"""Estimates each prompt segment's tokens. Sampled requests are split in the background, and no text is stored."""
