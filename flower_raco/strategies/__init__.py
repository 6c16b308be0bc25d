"""The training strategies. Each has a settings class and an algorithm, listed in `registry`."""
