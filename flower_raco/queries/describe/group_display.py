"""The results of `describe --by` in words and short cells, for the terminal and the HTML report."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from rich.console import RenderableType

from flower_raco.core.base.errors import listing
from flower_raco.core.spec.columns import DateColumn
from flower_raco.queries.columns import CLEAR_SIGMAS
from flower_raco.queries.describe.group_numbers import QUARTILES
from flower_raco.queries.describe.group_table import Figure, GroupTable
from flower_raco.queries.distributions import MAX_COLUMNS
from flower_raco.report import text

_ACROSS_PAGE, _ACROSS_TERMINAL = 5, 3
"""How many groups, counting all the records as one, fit side by side."""
_MAX_CATEGORIES, _MAX_CELLS = 20, 20_000
"""The most categories shown of one column, and roughly the most cells. The CSV file has all."""
_MAX_TERMINAL_GROUPS = 12
_LABELS = {"mean": "mean", "sd": "standard deviation", "q1": "lower quartile", "median": "median"}
_LABELS |= {"at_bounds": "at the job's bounds, or beyond"}
_LABELS |= {"q3": "upper quartile", "clamped": "beyond the limits", "empty": "empty or other"}
"""What a reader sees in place of each statistic's name in the CSV file."""


class Cell(NamedTuple):
    """One estimate as text.

    Attributes:
        value: The estimate, or "unknown".
        noise: Its noise with a plus-minus sign, or "" if there is none to show.
    """

    value: str
    noise: str = ""


class Block(NamedTuple):
    """The lines of the table that describe one column.

    Attributes:
        column: The column's name, or "" for the groups' sizes.
        note: What its means are of, or how many of its categories are left out.
        lines: Each line's label, and its cell for all the records and for each group.
    """

    column: str
    note: str
    lines: list[tuple[str, list[Cell]]]


@dataclass(frozen=True, eq=False)
class GroupDisplay:
    """The table by group and the distances, as text for a reader.

    Attributes:
        table: The results.
        units: What is counted: "records" or "people".
    """

    table: GroupTable
    units: str

    @property
    def by(self) -> str:
        """What defines the groups, as a reader would call it."""
        return self.table.counts.by.lstrip("@")

    @property
    def names(self) -> list[str]:
        """The heading of all the records, and of each group."""
        return self.table.counts.names

    def side_by_side(self, most: int = _ACROSS_PAGE) -> list[list[int]]:
        """Return the positions of the groups to show, divided evenly among tables that fit across.

        Args:
            most: The most groups in one table.
        """
        shown = self.table.counts.shown
        return [each.tolist() for each in np.array_split(shown, math.ceil(len(shown) / most))]

    @cached_property
    def blocks(self) -> list[Block]:
        """The table's lines, by column. A very large table ends early."""
        blocks, cells = list[Block](), 0
        for column, figures in groupby(self.table.figures, lambda figure: figure.column):
            if cells > _MAX_CELLS or len(blocks) > MAX_COLUMNS:
                return [*blocks, Block("More columns", "see by_group.csv", [])]
            blocks.append(self._block(column, list(figures)))
            cells += len(blocks[-1].lines) * len(self.names)
        return blocks

    @property
    def verdict(self) -> str:
        """A sentence that names the proxies."""
        comparisons, proxies = self.table.comparisons, self.table.proxies
        if not any(each.in_records for each in comparisons):
            return "No two groups could be compared."
        if not proxies:
            return f"No single column is shown to be a proxy of {self.by}."
        return f"Proxies of {self.by}, the strongest first: {listing(proxies)}."

    @property
    def warnings(self) -> list[str]:
        """A sentence on the groups that are too small to measure, and one on too wide bounds."""
        counts, numbers = self.table.counts, self.table.numbers
        shares = [each.found.values for each in self.table.figures if each.name == "empty"]
        is_known = np.isfinite(np.array(shares or [counts.sizes.divisors])).sum(0)
        small = [self.names[at] for at in counts.shown if not is_known[at]]
        lost = [name for name, number in numbers.items() if not number.is_located]
        sentences = {
            "Too small to measure under this noise, and left out of the distances": small,
            "Too few values to find within their bounds, so give tighter ones if you can": lost,
        }
        return [f"{why}: {listing(map(repr, names))}." for why, names in sentences.items() if names]

    @property
    def distance_titles(self) -> list[str]:
        """The headings of `distance_rows`."""
        between = ["Between"] * (len(self.names[self.table.counts.declared]) > 2)
        return ["Column", "Distance", "95% interval", "Beyond chance", *between, "Proxy"]

    @property
    def distance_rows(self) -> list[list[str]]:
        """A row for each column, with the most clearly large distance first."""
        rows, has_between = [], "Between" in self.distance_titles
        for name, own, beyond, is_proxy in self.table.comparisons[:MAX_COLUMNS]:
            cells, between = ["unknown", "", ""], ""
            if own and beyond:
                cells = [
                    f"{own.value:.2f}",
                    f"{own.low:.2f} to {own.high:.2f}",
                    f"{beyond.value:.2f}",
                ]
                between = " and ".join(self.names[at] for at in own.between)
            rows.append([name, *cells, *[between] * has_between, "yes" * is_proxy])
        return rows

    def shown(self) -> Iterator[RenderableType]:
        """Yield what the terminal shows."""
        yield text.plain(f"By {self.by}; ± is the standard deviation of the noise", "bold")
        tables = self.side_by_side(_ACROSS_TERMINAL)
        for groups in tables[: _MAX_TERMINAL_GROUPS // _ACROSS_TERMINAL]:
            titles = ["", *(self.names[at] for at in groups)]
            yield from (text.table(titles, self._terminal_rows(groups)), "")
        if len(self.table.counts.shown) > _MAX_TERMINAL_GROUPS:
            yield from (text.plain("The other groups are in by_group.csv and report.html."), "")
        yield text.plain("Total variation distance between the groups", "bold")
        yield from (text.table(self.distance_titles, self.distance_rows), "")
        yield text.plain(self.verdict)
        yield from (text.plain(each, "yellow") for each in self.warnings)

    def _terminal_rows(self, groups: list[int]) -> Iterator[list[object]]:
        for column, note, lines in self.blocks:
            if column:
                heading = text.plain(column, "bold") + text.plain(f", {note}" if note else "")
                yield [heading, *[""] * len(groups)]
            for label, cells in lines:
                indent = "  " if column else ""
                yield [indent + label, *(" ".join(cells[at]).strip() for at in groups)]

    def _block(self, column: str, figures: list[Figure]) -> Block:
        """Return one column's lines. Cells at the limits get a line only if there are some."""
        named = {figure.name: figure for figure in figures}
        if not column:
            return Block("", "", [(self.units, self._amounts(named["size"], 0))])
        lines, note = [], ""
        if number := self.table.numbers.get(column):
            own, limits = number.binning.column, number.binning.limits
            # Show four digits of the limits' range, but no more than five of the values.
            scale = max(np.ptp(limits), np.abs(limits).max() / 10)
            decimals = 0 if isinstance(own, DateColumn) else 3 - int(np.log10(scale) // 1)
            for name in ("mean", "sd", *QUARTILES):
                most = 0 if number.is_integer and name in QUARTILES else max(decimals, 0)
                lines.append((_LABELS[name], self._amounts(named[name], most)))
            low, high = (text.short(own.cell_of(float(each))) for each in limits)
            note = f"limits {low} to {high}"
        counts, shares = ([f for f in figures if f.name == name] for name in ("count", "share"))
        order = np.argsort([-each.found.values[0] for each in counts], kind="stable")
        for at in sorted(order[:_MAX_CATEGORIES]):
            label = f"special value {shares[at].of}" if number else shares[at].of
            lines.append((label, _shares(shares[at], counts[at])))
        if len(counts) > _MAX_CATEGORIES:
            note = f"without {len(counts) - _MAX_CATEGORIES:,} rarer values"
        outer = [named[name] for name in ("clamped", "at_bounds") if name in named]
        lines += [(_LABELS[each.name], _shares(each)) for each in outer if _is_clear(each)]
        if empty := named.get("empty"):
            lines.append(("empty" if number else _LABELS["empty"], _shares(empty)))
        return Block(column, note, lines)

    def _amounts(self, figure: Figure, most_decimals: int) -> list[Cell]:
        """Return a line's cells, with no more decimals than its least noisy estimate supports."""
        values, noise = figure.found.values, figure.found.noise
        least = min(noise[noise > 0], default=0)
        decimals = (
            int(np.clip(-(np.log10(least) // 1), 0, most_decimals)) if least else most_decimals
        )
        is_date = self.table.is_date(figure)
        column = self.table.counts.strata.schema.columns.get(figure.column)
        unit = " days" if isinstance(column, DateColumn) else ""

        def cell(value: float, error: float) -> Cell:
            if math.isnan(value):
                return Cell("unknown")
            amount = f"{round(value, decimals) + 0.0:,.{decimals}f}{unit}"
            shown = str(date.fromordinal(round(value))) if is_date else amount
            if error < 0.5 * 10.0**-decimals:  # It would round to 0.
                return Cell(shown)
            return Cell(shown, f"±{error:,.{decimals}f}{unit * is_date}")

        return list(map(cell, values, noise))


def _is_clear(shares: Figure) -> bool:
    """Return whether a share is clearly above 0 in any group."""
    return bool((shares.found.values > CLEAR_SIGMAS * shares.found.noise).any())


def _shares(shares: Figure, counts: Figure | None = None) -> list[Cell]:
    """Return a line of percentages, each after its count if `counts` is given."""
    cells = []
    for at, (share, noise) in enumerate(zip(shares.found.values, shares.found.noise, strict=True)):
        value = f"{counts.found.values[at]:,.0f} ({share:.1%})" if counts else f"{share:.1%}"
        error = f"±{noise:.1%}" if noise >= 0.0005 else ""
        cells.append(Cell("unknown") if math.isnan(share) else Cell(value, error))
    return cells
