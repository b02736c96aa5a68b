"""Decodes the two encodings of an export request to messages with the same field names, in bounded memory."""
