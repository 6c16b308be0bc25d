"""The sums over records that a site can release: one class for each, listed in `registry`."""
