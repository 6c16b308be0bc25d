"""The query that fits a synthetic table to private moments."""
