"""Private queries: plans that answer with a table, and train no model."""
