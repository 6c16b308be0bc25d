"""Per-record gradients and their clipped sums. Nothing here knows of Flower or noise."""
