"""A model's metrics, and whether it meets each constraint, from exact counts or from noisy sums."""
