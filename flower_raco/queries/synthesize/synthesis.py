"""The result of `synthesize`: a synthetic table, principal components, and their files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from rich.console import RenderableType

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.spec.columns import ListColumn, NumberColumn
from flower_raco.core.spec.schema import Schema
from flower_raco.queries import distributions
from flower_raco.queries.base import Answer, as_csv
from flower_raco.report import html, text
from flower_raco.report.panels import Panel
from flower_raco.run.folder import COMPONENTS, COVARIANCE, COVARIANCE_NOISE, PAGE, SYNTHETIC

_LOADINGS_SHOWN = 3
"""How many of each component's largest loadings the HTML report lists."""


@dataclass(frozen=True, eq=False, repr=False)
class Synthesis(Answer):
    """The result of `synthesize`. `table` is the synthetic table, and `report` is report.json.

    Attributes:
        components: The principal components of the real records' features, one row per loading.
        covariance: The features' covariance matrix, estimated from the released moments.
        covariance_noise: The standard deviation of the noise in each entry of `covariance`.
        warnings: Sentences on where the synthetic table may mislead.
    """

    components: pd.DataFrame
    covariance: pd.DataFrame
    covariance_noise: pd.DataFrame
    warnings: list[str]
    _schema: Schema
    """The schema that was sent to the sites. The table was fitted to its columns."""
    _misfit: float
    """The distance between the fitted and the released moments, in units of their noise."""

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
            plots=distributions.plots(list(self._panels())),
            components=[rows.to_dict("records") for _, rows in tops.groupby("component")],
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

    def _panels(self) -> Iterator[Panel]:
        """Yield a chart of the distribution of the synthetic label and of each other column."""
        schema = self._schema
        parsed = ParsedTable(self.table.head(100_000), schema)

        def shares(title: str, values: Sequence[object], codes: Ints) -> Panel:
            counts = np.bincount(codes, minlength=len(values) + 1)
            return distributions.category_shares(title, values, list(counts / len(codes)))

        if schema.label not in schema.sources.values():
            yield shares(schema.label, schema.classes, parsed.labels)
        for name, column in list(schema.columns.items())[: distributions.MAX_COLUMNS]:
            values, title = parsed.column(name), column.reads(name)
            if isinstance(column, ListColumn):
                column.encode(values, features := np.zeros((len(values), column.width)))
                yield distributions.category_shares(title, column.any_of, list(features.mean(0)))
            elif not isinstance(column, NumberColumn):
                yield shares(title, column.categories, values)
            else:
                yield from _number_panels(title, column, values)


def _number_panels(title: str, column: NumberColumn, values: Floats) -> Iterator[Panel]:
    """Yield a histogram of a numeric column's amounts, and the shares of any special values."""
    amounts = column.amounts(values)
    if (filled := np.sort(amounts[~np.isnan(amounts)])).size:
        edges = distributions.inner_edges(column, are_integers=not (filled % 1).any())
        below = np.searchsorted(filled, edges) / len(filled)
        yield distributions.histogram(title, column, edges, below)
    if column.special:
        shares = list(column.indicators(values).mean(0)[:-1])
        yield distributions.category_shares(
            f"{title}: special values", column.special_cells, shares
        )
