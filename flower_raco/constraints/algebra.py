"""The rate algebra: every constraint bounds the worst of some weighted sums of rates."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from flower_raco.arrays import Floats, Mask
from flower_raco.constraints.histogram import Histogram
from flower_raco.constraints.strata import Partition

MAX_LINES = 5_000
_MAX_ENTRIES = 20_000_000


@dataclass(frozen=True, eq=False)
class Rate:
    """The share of the event `of` within the event `among`."""

    of: Mask
    among: Mask
    what: str
    group: str


@dataclass(frozen=True, eq=False)
class Line:
    """One figure that a constraint limits: (sum of weight * rate + offset) / `over`."""

    about: str
    terms: Sequence[tuple[float, Rate]]
    offset: float = 0.0
    over: Rate | None = None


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


class Rows(Rates):
    """A constraint's lines as arrays, over the rates that they share."""

    def __init__(
        self,
        lines: Iterable[Line],
        partition: Partition,
        name: str = "",
        bound: float = 1.0,
        is_floor: bool = False,
        reach: tuple[float, float] = (0.0, 1.0),
        *,
        on_population: bool = False,
        reads_label: bool = True,
    ) -> None:
        self.reads_label = reads_label
        self.on_population = on_population
        """Whether the bound is on new records from the same source as the training records."""
        self.partition, self.name, self.bound = partition, name, bound
        self.sign = -1 if is_floor else 1
        """1 where the bound is a ceiling and -1 where it is a floor."""
        self.reach = reach
        """The least and the most that the constraint's figure can be."""
        most = min(MAX_LINES, _MAX_ENTRIES // partition.everyone.size)
        self.lines = kept = list(islice(lines, most + 1))
        if len(kept) > most:
            advice = 'merge groups, name fewer classes, or set compare = "rest"'
            raise ValueError(f"it makes more than {most:,} comparisons; {advice}")
        if not kept:
            raise ValueError(
                "it needs at least two groups to compare; by site, give several files or --split"
            )
        used = [rate for line in kept for _, rate in line.terms] + [x.over for x in kept if x.over]
        index = {rate: at for at, rate in enumerate(dict.fromkeys(used))}
        self.rates, self.offsets = list(index), np.array([line.offset for line in kept])
        super().__init__((rate.of, rate.among) for rate in index)
        self.weights: Floats = np.zeros((len(kept), len(index)))
        self.over = np.zeros_like(self.weights)
        for row, line in enumerate(kept):
            for weight, rate in line.terms:
                self.weights[row, index[rate]] += weight
            if line.over:
                self.over[row, index[line.over]] = 1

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
    def uses(self) -> Mask:
        """Which rates each line depends on."""
        uses: Mask = (self.weights != 0) | (self.over != 0)
        return uses
