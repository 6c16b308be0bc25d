"""The plots of a report: one class for each, listed in `registry`."""
