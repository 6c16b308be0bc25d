"""The job (a training run's public description) and its plan (what is released, how noisily)."""
