"""Every query, by the name of its command."""

from typing import TYPE_CHECKING

from flower_raco.registry import Registry

if TYPE_CHECKING:
    from flower_raco.queries.base import Query  # noqa: F401

QUERIES = Registry[str, "Query"](__package__)
QUERIES["describe"] = ".describe.query:Describe"
QUERIES["synthesize"] = ".synthesize.query:Synthesize"

MAX_ROWS = 2_000_000
"""The most rows of a synthetic table. So many of 50 columns take about 4 GB as they are drawn."""
