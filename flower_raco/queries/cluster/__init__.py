"""The query `cluster`, which finds segments of the records."""
