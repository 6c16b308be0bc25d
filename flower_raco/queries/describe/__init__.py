"""The query that tightens a job's bounds, from private quantiles and shares."""
