"""The job: everything public about a training, and the plan that follows from it."""
