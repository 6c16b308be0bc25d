"""Clusters of records: the size of a search for them, and the group column that they make.

A set of k clusters is an array of *forms*, of shape (k, 1 + rank, width). Each form is a linear
function of an encoded row. A row belongs to the cluster with the highest score, which is the value
of the cluster's first form plus the squares of its others. That covers both the nearest centre
(rank 0) and the nearest subspace.
"""

import base64
import binascii
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import listing
from flower_raco.core.base.settings import Name, Settings, optional
from flower_raco.core.spec.columns import CellFormat, Column, Parser, as_column
from flower_raco.core.spec.values import Values

MAX_CLUSTERS = 100
"""The most clusters that a query may find, and so that a group column may have."""
MAX_CANDIDATES = 3 * MAX_CLUSTERS
"""The most clusters that a query may try at once, before it merges them."""
MAX_RANK = 20
"""The most dimensions of a cluster's subspace."""
MAX_CLUSTERED_WIDTH = 2_000
"""The most features by which rows are clustered. Sites make such rows dense."""

_LARGEST_COEFFICIENT = 1e12
_STORED = "<f4"
"""The type in which a job stores forms. Single precision halves the size of a plan."""

Rank = Annotated[int, Field(strict=True, ge=0, le=MAX_RANK)]


class ClusterSearch(Settings):
    """The size of the sums with which a query looks for clusters."""

    candidates: Annotated[int, Field(strict=True, ge=1, le=MAX_CANDIDATES)]
    """The number of clusters in a request."""
    rank: Rank
    """The dimensions of each cluster's subspace, or 0 for clusters around centres."""


class ClusterColumn(Column):
    """A group column that no table holds: each row's cluster, computed from that row's own cells.

    It has its own copy of the clustered columns, so it means the same in any job.
    """

    clusters: Annotated[int, Field(strict=True, ge=2, le=MAX_CLUSTERS)]
    """The number of clusters. They are the column's categories, numbered from 1."""
    rank: Rank = optional(0)
    """The dimensions of each cluster's subspace, or 0 for clusters around centres."""
    columns: dict[Name, Annotated[SerializeAsAny[Column], BeforeValidator(as_column)]]
    """The columns that were clustered, with the bounds and categories that they had."""
    queries: Annotated[tuple[dict[str, str | float], ...], Field(min_length=1, max_length=100)]
    """The private queries that the clusters came from, as a job's `descriptions`."""
    drafted: Annotated[bool, Field(strict=True)] = optional(False)
    """Whether those columns were drafted from private data, and not checked."""
    forms: Annotated[str, Field(strict=True)]
    """The clusters' forms, as the Base64 of single-precision numbers."""
    categories: Values = Field((), exclude=True)
    feature: bool = False

    expected: ClassVar[str] = "a cluster"
    parsed_type: ClassVar[type] = np.int64

    @model_validator(mode="after")
    def _is_only_clusters(self) -> Self:
        numbers = tuple(range(1, self.clusters + 1))
        if (
            self.categories not in ((), numbers)
            or self.source
            or (self.min, self.max) != (None,) * 2
        ):
            raise ValueError("a column of clusters has no categories, bounds or `from` of its own")
        if not self.columns or not all(column.feature for column in self.columns.values()):
            raise ValueError("a column of clusters needs the features that were clustered")
        vars(self)["categories"] = numbers
        return self

    @classmethod
    def claims(cls, given: Mapping[str, Any]) -> bool:
        return "clusters" in given

    @property
    def width(self) -> int:
        return self.clusters + 1

    @property
    def summary(self) -> str:
        sources = listing(column.reads(name) for name, column in self.columns.items())
        return f"{self.clusters} clusters, computed at the site from {sources}"

    @property
    def extreme(self) -> object:
        return 1

    def parser(self, schema: CellFormat) -> Parser:
        raise NotImplementedError("a column of clusters has no cells to parse")

    def forms_for(self, width: int) -> Floats:
        """Return the clusters' forms, as (clusters, 1 + rank, width).

        Args:
            width: The number of features in a row of the clustered columns, with the constant.

        Raises:
            ValueError: If `forms` is not that many finite numbers.
        """
        try:
            numbers = np.frombuffer(base64.b64decode(self.forms, validate=True), _STORED)
            forms = numbers.reshape(self.clusters, 1 + self.rank, width).astype(np.float64)
        except (binascii.Error, ValueError):
            raise ValueError("the clusters' `forms` do not fit their columns") from None
        if not (np.abs(forms) <= _LARGEST_COEFFICIENT).all():
            raise ValueError("the clusters' `forms` hold a number that is out of range")
        return forms


def as_stored(forms: Floats) -> Floats:
    """Return forms rounded as a job stores them, so that storing them moves no row.

    Args:
        forms: The forms of some clusters.
    """
    return forms.astype(_STORED).astype(np.float64)


def forms_text(forms: Floats) -> str:
    """Return forms as `ClusterColumn.forms` holds them.

    Args:
        forms: The forms of some clusters.
    """
    return base64.b64encode(forms.astype(_STORED).tobytes()).decode()


def as_column_or_clusters(given: Any) -> Any:
    """Return the `Column` that an entry of `[data.columns]` describes, which may be of clusters.

    Args:
        given: The entry. Anything but a mapping is returned unchanged, for pydantic to validate.

    Raises:
        ValueError: If the entry is invalid.
    """
    is_clusters = isinstance(given, Mapping) and ClusterColumn.claims(given)
    if is_clusters and "forms" not in given:
        raise ValueError('`clusters` must name the --out folder of `cluster`, as in "segments"')
    return ClusterColumn.model_validate(given) if is_clusters else as_column(given)
