"""The result of `cluster`: a table of the clusters, their group column, and their files."""

import json
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from rich.console import RenderableType

from flower_raco.core.base.arrays import Floats
from flower_raco.core.records.embedding import Folder
from flower_raco.core.records.reading import Source
from flower_raco.core.spec.clusters import ClusterColumn, forms_text
from flower_raco.core.spec.schema import Schema
from flower_raco.inspection.embedding import PredictionEmbedder
from flower_raco.inspection.sources import read_source
from flower_raco.job.clusters import CLUSTERS_FILE, CLUSTERS_VERSION
from flower_raco.job.job import DescribeRun, Job
from flower_raco.queries.base import Answer
from flower_raco.queries.cluster.profiles import Profiles
from flower_raco.report import html, text
from flower_raco.report.report import QueryReport
from flower_raco.run.folder import JOB, PAGE

_COMMON_CLASSES = 3
"""The most classes whose shares the page and the terminal show for a cluster."""
_SHOWN_NOISE = 0.01
"""The least uncertainty for which a share is shown as an interval."""


@dataclass(frozen=True, eq=False, repr=False)
class Clusters(Answer):
    """The result of `cluster`. `table` has a row for each cluster, and `report` is report.json.

    Attributes:
        job: The job with the clusters as one more group column, and with their privacy cost.
        column: That column's name, which is "cluster" unless the job uses that name already.
        warnings: Sentences on where the clusters may mislead.

    Examples:
        >>> from flower_raco import cluster, load_adult
        >>> training, test = load_adult()
        >>> columns = {"age": {"min": 17, "max": 90}, "hours_per_week": {"min": 1, "max": 99}}
        >>> job = {
        ...     "data": {"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     "privacy": {"epsilon": 1.0, "delta": 1e-5},
        ... }
        >>> sorted(cluster(job, training, k=3).assign(test).unique().tolist())
        [1, 2, 3]
    """

    job: Job
    column: str
    warnings: list[str]

    @classmethod
    def of(cls, job: Job, report: QueryReport, profiles: Profiles, forms: Floats) -> Self:
        """Return the result of a finished query.

        Args:
            job: The job as the user wrote it.
            report: The report of the query's privacy cost.
            profiles: What the last round says of each cluster.
            forms: The clusters, as the sites applied them in that round.
        """
        query = report.as_description("clustering")
        clustered, name = with_clusters(job, profiles.schema, forms, query)
        return cls(profiles.table(), report, clustered, name, _warnings(profiles))

    def assign(self, table: Source, *, images: Folder = None) -> "pd.Series[int]":
        """Return each row's cluster, counting from 1. This runs locally, and costs no privacy.

        A later job that reads these numbers as an ordinary column leaves the clustering out of its
        total cost. Use `job` for that instead.

        Args:
            table: A data frame or a file with the columns that were clustered. It needs no label.
            images: The folder that image paths are relative to.

        Raises:
            UserError: If the table lacks a column.
        """
        schema = self.job.data.clustered_by(self._column)
        parsed = read_source(table, schema, schema.read_by_model, PredictionEmbedder(images))
        return pd.Series(parsed.clusters(self._column) + 1, parsed.table.index, name=self.column)

    @property
    def _column(self) -> ClusterColumn:
        return self.job.data.cluster_columns[self.column]

    def files(self) -> dict[str, bytes | str]:
        column = self._column.model_dump(mode="json", exclude_defaults=True)
        stored = {"format_version": CLUSTERS_VERSION, "column": column}
        rows, rank = self._rows(), self._column.rank
        page = html.render(
            "clusters.html", self.guarantee, rows=rows, rank=rank, warnings=self.warnings
        )
        more = {CLUSTERS_FILE: json.dumps(stored) + "\n", JOB: self.job.to_toml(), PAGE: page}
        return super().files() | more

    def _rows(self) -> list[dict[str, Any]]:
        """Return each cluster's row of `table`, with a text on its commonest classes."""
        shares = self.table.filter(regex="^share_").rename(columns=lambda name: name[6:])

        def classes(row: "pd.Series[float]", noise: float) -> str:
            common = row.dropna() if len(row) == 2 else row.dropna().nlargest(_COMMON_CLASSES)
            texts = (f"{name}: {_share_text(share, noise)}" for name, share in common.items())
            return ", ".join(texts) or "unknown"

        texts = [
            classes(row, self.table["class_noise"][at]) if len(row) else ""
            for at, (_, row) in enumerate(shares.iterrows())
        ]
        return self.table.assign(classes=texts).to_dict("records")  # type: ignore[return-value]

    def _shown(self) -> list[RenderableType]:
        titles = (
            "Cluster",
            self.guarantee.units.capitalize(),
            "Share",
            self.job.data.label,
            "What sets it apart",
        )
        rows = (
            (
                row["cluster"],
                f"{row['size']:,}",
                f"{row['share']:.0%}",
                row["classes"],
                row["sets_it_apart"],
            )
            for row in self._rows()
        )
        return [text.table(titles, rows), *(text.plain(each, "yellow") for each in self.warnings)]


def with_clusters(job: Job, schema: Schema, forms: Floats, query: DescribeRun) -> tuple[Job, str]:
    """Return a job with some clusters as one more group column, and that column's name.

    Args:
        job: The job as the user wrote it.
        schema: The schema that the sites were sent.
        forms: The clusters.
        query: The query that found them.

    Raises:
        UserError: If the job would then exceed a limit.
    """
    column = {
        "clusters": len(forms),
        "rank": forms.shape[1] - 1,
        "columns": schema.columns,
        "queries": [each.model_dump(exclude_none=True) for each in (*job.descriptions, query)],
        "drafted": job.data.drafted,
        "forms": forms_text(forms),
    }
    name = "cluster"
    while name in (*job.data.columns, *job.data.names):
        name += "'"
    columns = {**job.data.columns, name: column}
    return job.replace(data=job.data.as_table() | {"columns": columns}), name


def _share_text(share: float, noise: float) -> str:
    """Return a noisy share as a percentage or, if its noise would show, as a 95% interval."""
    if 2 * noise < _SHOWN_NOISE:
        return f"{share:.0%}"
    return f"{max(share - 2 * noise, 0):.0%} to {min(share + 2 * noise, 1):.0%}"


def _warnings(profiles: Profiles) -> list[str]:
    """Return a warning if noise hides some of the clusters."""
    hidden = int((~profiles.is_clear).sum())
    if not hidden:
        return []
    return [
        f"{hidden} of the {len(profiles.sizes)} clusters may be empty, since noise hides their "
        "sizes. Ask for fewer clusters, or use more records or a larger epsilon."
    ]
