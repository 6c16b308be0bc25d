"""Rate constraints, as functions of a histogram. Nothing here sees a record."""
