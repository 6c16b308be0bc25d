"""The public description of the data: the schema, the kinds of column and the strata."""
