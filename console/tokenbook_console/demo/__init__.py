"""A fake provider, and a RAG app that calls it through the real SDKs."""
