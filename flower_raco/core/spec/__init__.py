"""The public description of the data: its columns, and the strata (groups by label)."""
