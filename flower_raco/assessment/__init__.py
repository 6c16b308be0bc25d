"""A model's metrics and constraint verdicts, computed from exact counts or from noisy sums."""
