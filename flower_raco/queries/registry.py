"""Every query, by the name of its command."""

from typing import TYPE_CHECKING

from flower_raco.registry import Registry

if TYPE_CHECKING:
    from flower_raco.queries.base import Query  # noqa: F401

QUERIES = Registry[str, "Query"](__package__)
