"""A finished run: its model, its folder, and its use as a warm start."""
