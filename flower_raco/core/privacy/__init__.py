"""The plan of a run's noisy sums, its privacy cost, and the noise, masks and budget ledger."""
