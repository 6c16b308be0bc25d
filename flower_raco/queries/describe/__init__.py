"""The `describe` query: private quantiles and shares, and a job with tighter column bounds."""
