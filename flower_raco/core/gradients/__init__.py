"""Per-record gradients and their clipped sums."""
