"""The ways to train: each has its settings and its algorithm, and is listed in `registry`."""
