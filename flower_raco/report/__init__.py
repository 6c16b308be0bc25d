"""A run's report as typed data, and its rendering as an HTML page and as terminal text."""
