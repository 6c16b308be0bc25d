"""The registry of queries."""

from flower_raco.queries.base import Query
from flower_raco.queries.describe.query import Describe
from flower_raco.queries.synthesize.query import Synthesize

QUERIES: dict[str, type[Query]] = {"describe": Describe, "synthesize": Synthesize}
"""Each query, by the name of its command. Add a new query here."""
