"""The job, which is the public description of a training run, and the plan that follows from it."""
