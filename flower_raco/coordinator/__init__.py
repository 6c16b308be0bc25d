"""The coordinator: the server that runs a training run's or query's rounds. It sees no record."""
