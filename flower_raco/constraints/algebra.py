"""The rate algebra: every constraint bounds the worst of some weighted sums of rates."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np

from flower_raco.constraints.histogram import Histogram
from flower_raco.core.base.arrays import Floats, Mask
from flower_raco.core.spec.strata import Partition
from flower_raco.core.spec.values import Value

MAX_LINES = 5_000
_MAX_ENTRIES = 20_000_000


@dataclass(frozen=True, eq=False)
class Rate:
    """The share of the event `of` within the event `among`."""

    of: Mask
    among: Mask
    what: str
    group: str
    is_undeclared: bool = False
    """Whether the group is that of the rows whose group is empty or undeclared."""


@dataclass(frozen=True, eq=False)
class Inequality:
    """One figure that a constraint limits: (sum of weight * rate + offset) / `over`."""

    about: str
    terms: Sequence[tuple[float, Rate]]
    offset: float = 0.0
    over: Rate | None = None

    @property
    def rates(self) -> list[Rate]:
        """The rates on which the figure depends."""
        return [rate for _, rate in self.terms] + ([self.over] if self.over else [])


@dataclass(frozen=True, eq=False)
class Scope:
    """What a constraint counts, for the sentence of its verdict."""

    classes: Sequence[Value] = ()
    """The classes whose rates it bounds. There are none if it treats all classes alike."""
    groups: int = 1
    """How many declared groups it has."""
    is_by_site: bool = False
    """Whether its rates are those of single sites."""
    undeclared: tuple[str, Mask] | None = None
    """The name and the strata of the rows that are in none of its declared groups."""
    excludes_undeclared: bool = False
    """Whether the job leaves those rows without a bound."""


class Rates:
    """Some rates, as the tables of their events over a histogram: (rates, strata, classes)."""

    def __init__(self, events: Iterable[tuple[Mask, Mask]]) -> None:
        """Each rate is the share of its first event within its second."""
        of, among = np.array([*zip(*events, strict=True)])
        self.of: Floats = (of & among).astype(np.float64)
        self.among: Floats = among.astype(np.float64)

    def sizes(self, mass: Floats) -> Floats:
        return np.tensordot(self.among, mass, 2)

    def values(self, mass: Floats) -> Floats:
        """The value of each rate in a histogram, or 0 where its denominator is empty."""
        top, sizes = np.tensordot(self.of, mass, 2), self.sizes(mass)
        return np.clip(np.divide(top, sizes, out=np.zeros_like(top), where=sizes > 0), 0, 1)

    def slopes(self, values: Floats, sizes: Floats) -> Floats:
        """How each rate changes with each entry of the histogram."""
        return (self.of - values[:, None, None] * self.among) / sizes[:, None, None]


class Inequalities(Rates):
    """A constraint's lines as arrays, over the rates that they share."""

    def __init__(
        self,
        lines: Iterable[Inequality],
        partition: Partition,
        name: str = "",
        bound: float = 1.0,
        is_floor: bool = False,
        reach: tuple[float, float] = (0.0, 1.0),
        *,
        on_population: bool = False,
        reads_label: bool = True,
        scope: Scope | None = None,
    ) -> None:
        self.reads_label, self.scope = reads_label, scope or Scope()
        self.on_population = on_population
        """Whether the bound is on new records from the same source as the training records."""
        self.partition, self.name, self.bound = partition, name, bound
        self.sign = -1 if is_floor else 1
        """1 where the bound is a ceiling and -1 where it is a floor."""
        self.reach = reach
        """The least and the most that the constraint's figure can be."""
        self._tabulate(_within_limits(lines, partition))

    def _tabulate(self, lines: list[Inequality]) -> None:
        self.lines = lines
        used = [rate for line in lines for rate in line.rates]
        index = {rate: at for at, rate in enumerate(dict.fromkeys(used))}
        self.rates, self.offsets = list(index), np.array([line.offset for line in lines])
        super().__init__((rate.of, rate.among) for rate in index)
        self.is_undeclared: Mask = np.array([rate.is_undeclared for rate in index])
        """Which rates are of the rows whose group is empty or undeclared."""
        self.weights: Floats = np.zeros((len(lines), len(index)))
        self.over = np.zeros_like(self.weights)
        for row, line in enumerate(lines):
            for weight, rate in line.terms:
                self.weights[row, index[rate]] += weight
            if line.over:
                self.over[row, index[line.over]] = 1

    def lines_using(self, rates: Mask) -> Mask:
        """Which lines depend on any of some rates.

        Args:
            rates: A flag for each of the constraint's rates.
        """
        return np.asarray(self.uses[:, rates].any(axis=1))

    def without(self, rates: Mask) -> Self:
        """The same constraint without the lines that depend on some rates.

        Args:
            rates: A flag for each of the constraint's rates. Some line must use none of them.
        """
        if not rates.any():
            return self
        narrower = copy(self)
        narrower._tabulate(list(compress(self.lines, ~self.lines_using(rates))))
        return narrower

    def about_records(self) -> Self:
        """The same constraint, on the records that are counted and not on new ones."""
        own = copy(self)
        own.on_population = False
        return own

    def judged_by(self, histogram: Histogram) -> Histogram:
        """A histogram's part for this constraint, with the error that bears on its verdict."""
        own = histogram.within(self.partition.span)
        return own.of_population(self.reads_label) if self.on_population else own

    def figures(self, values: Floats) -> Floats:
        """Each line's figure. A ratio to a rate of 0 counts as 1: nobody is favoured."""
        top = self.weights @ values + self.offsets
        bottom = np.where(self.over.any(axis=1), self.over @ values, 1.0)
        figures: Floats = np.divide(top, bottom, out=np.ones_like(top), where=bottom > 0)
        return figures

    def divisors(self, values: Floats) -> Floats:
        """What each line is divided by at these rates: 1, or a ratio's lower rate kept above 0."""
        return np.where(self.over.any(axis=1), np.maximum(self.over @ values, 0.01), 1.0)

    def linear(self, limit: float | Floats) -> tuple[Floats, Floats]:
        """(A, c) such that a line is within its limit where `A @ rates + c <= 0`."""
        limits = np.broadcast_to(limit, len(self.lines))
        matrix = self.weights - limits[:, None] * self.over
        constant = self.offsets - limits * ~self.over.any(axis=1)
        return self.sign * matrix, self.sign * constant

    @property
    def compares(self) -> bool:
        """Whether any line is made of more than one rate."""
        return bool(self.uses.sum(axis=1).max() > 1)

    @property
    def counts_predictions(self) -> bool:
        """Whether any rate's denominator depends on the predictions, as a precision's does."""
        return bool(np.ptp(self.among, axis=-1).any())

    @property
    def uses(self) -> Mask:
        """Which rates each line depends on."""
        uses: Mask = (self.weights != 0) | (self.over != 0)
        return uses


def _within_limits(lines: Iterable[Inequality], partition: Partition) -> list[Inequality]:
    """List the lines, or refuse too many or none. Only those of declared groups count for that."""
    most = min(MAX_LINES, _MAX_ENTRIES // partition.everyone.size)
    listed, declared = [], 0
    for line in lines:
        listed.append(line)
        declared += not any(rate.is_undeclared for rate in line.rates)
        if declared > most:
            advice = 'merge groups, name fewer classes, or set compare = "rest"'
            raise ValueError(f"it makes more than {most:,} comparisons; {advice}")
    if not declared:
        raise ValueError(
            "it needs at least two groups to compare; by site, give several files or --split"
        )
    return listed


def crossings_for(needs: Iterable[Iterable[str]]) -> tuple[tuple[str, ...], ...]:
    """The fewest partitions that serve these sets of columns without crossing any two of them."""
    sets = {frozenset(columns) for columns in needs} | {frozenset[str]()}
    widest = [columns for columns in sets if not any(columns < other for other in sets)]
    return tuple(sorted(tuple(sorted(columns)) for columns in widest))
