"""The kinds of column that a job can declare: one class for each, listed in `registry`."""
