"""An empirical check of a job's epsilon, which runs the sites' own code on synthetic records."""
