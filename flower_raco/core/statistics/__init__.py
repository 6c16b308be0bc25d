"""The sums over records that a site can release, each with its sensitivity."""
