"""The `synthesize` query: private moments, and a synthetic table that is fitted to them."""
