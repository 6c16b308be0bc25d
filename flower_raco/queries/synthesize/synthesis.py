"""A synthetic table with its components, and the files and the page that show them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from rich.console import RenderableType

from flower_raco.core.base.arrays import Ints
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.spec.columns import NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.queries import charts
from flower_raco.queries.base import Answer, as_csv
from flower_raco.report import html, text
from flower_raco.report.charts import Chart
from flower_raco.run.folder import COMPONENTS, COVARIANCE, COVARIANCE_NOISE, PAGE, SYNTHETIC

_LOADINGS_SHOWN = 3


@dataclass(frozen=True, eq=False, repr=False)
class Synthesis(Answer):
    """What `synthesize` returns. `table` is the synthetic table, and `report` is report.json."""

    components: pd.DataFrame
    covariance: pd.DataFrame
    covariance_noise: pd.DataFrame
    warnings: list[str]
    _schema: Schema
    """The schema that the sites were asked, whose columns the table was fitted to."""
    _misfit: float

    def files(self) -> dict[str, bytes | str]:
        schema, strongest = self._schema, self.components["loading"].abs().sort_values().index[::-1]
        tops = self.components.loc[strongest].groupby("component").head(_LOADINGS_SHOWN)
        page = html.render(
            "synthesis.html",
            self.guarantee,
            rows=len(self.table),
            label=schema.label,
            warnings=self.warnings,
            misfit=self._misfit,
            columns=list(self._charts()),
            components=[own.to_dict("records") for _, own in tops.groupby("component")],
        )
        matrices = {COVARIANCE: self.covariance, COVARIANCE_NOISE: self.covariance_noise}
        return {
            SYNTHETIC: as_csv(self.table, schema.decimal).encode(schema.encoding),
            COMPONENTS: as_csv(self.components.round(6)),
            **{
                name: as_csv(m.round(6).reset_index(names="(feature)"))
                for name, m in matrices.items()
            },
            PAGE: page,
        }

    def _shown(self) -> list[RenderableType]:
        size = f"A SYNTHETIC table of {len(self.table):,} rows and {self.table.shape[1]} columns."
        return [text.plain(size, "bold"), *(text.plain(each, "yellow") for each in self.warnings)]

    def _charts(self) -> Iterator[Chart | charts.Shares]:
        schema = self._schema
        parsed = Parsed(self.table.head(100_000), schema)

        def shares(codes: Ints, count: int) -> list[float]:
            return list(np.bincount(codes, minlength=count + 1) / len(codes))

        if schema.label not in schema.sources.values():
            yield charts.shares(
                schema.label, schema.classes, shares(parsed.labels, len(schema.classes))
            )
        for name, column in list(schema.columns.items())[: charts.MOST_COLUMNS]:
            values, title = parsed.column(name), column.reads(name)
            if not isinstance(column, NumberColumn):
                yield charts.shares(
                    title, column.categories, shares(values, len(column.categories))
                )
            elif (filled := np.sort(values[~np.isnan(values)])).size:
                edges = charts.inner_edges(column, are_whole=not (filled % 1).any())
                below = np.searchsorted(filled, edges) / len(filled)
                yield charts.histogram(title, column, edges, below)
