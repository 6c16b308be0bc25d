"""Private queries, which spend a job's privacy budget on a table of results, not on a model.

`base` defines a query and its answer, and `asking` lists the queries and runs one on the
sites. `describe` and `synthesize` are the built-in queries, and `columns` has what they share.
"""
