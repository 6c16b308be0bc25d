"""Encoded records, and the snapshot in which a site keeps them between messages."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flower_raco.arrays import Arrays, Floats, Ints, Mask, pack, unpack
from flower_raco.files import write_atomically
from flower_raco.settings import FORMAT_VERSION

_CODES = "codes/"


@dataclass(frozen=True, eq=False)
class Records:
    """A table's usable rows, encoded as arrays with one entry for each row."""

    inputs: NDArray[Any]
    """Rows of features that end in a constant 1, or the arrays of `data.input`."""
    labels: Ints
    codes: dict[str, Ints]
    """For each categorical column, the index of each row's category or of the extra slot."""
    people: Ints
    """Whom each row is about, numbered from 0. Without `person`, each row is someone else."""
    targets: Floats | None = None
    """The labels of a regression, whose rows are all of class 0."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight: one over its person's number of rows.

        A person so weighs 1 in every sum, which bounds what they add however many rows they have.
        """
        return 1 / np.bincount(self.people)[self.people]

    @property
    def headcount(self) -> int:
        return int(self.people.max(initial=-1)) + 1

    def of_people(self, chosen: Mask) -> Self:
        """All the rows of the chosen people."""
        rows = np.flatnonzero(chosen[self.people])
        renumbered = np.cumsum(chosen) - 1
        codes = {name: column[rows] for name, column in self.codes.items()}
        targets = None if self.targets is None else self.targets[rows]
        people = renumbered[self.people[rows]]
        return type(self)(self.inputs[rows], self.labels[rows], codes, people, targets)

    def targets_within(self, span: tuple[float, float]) -> Floats:
        """What least squares fits: numbers clamped to the span, or two classes as its ends."""
        return np.take(span, self.labels) if self.targets is None else self.targets.clip(*span)

    def nobody(self) -> Self:
        """Records with the same columns and no rows."""
        return self.of_people(np.zeros(self.headcount, dtype=bool))

    def stand_in(self) -> Self:
        """One made-up row of zeros, in the same columns."""
        zeros = {k: np.zeros((1, *v.shape[1:]), v.dtype) for k, v in self.arrays.items()}
        return self._of(zeros)

    @property
    def arrays(self) -> Arrays:
        arrays = {"inputs": self.inputs, "labels": self.labels, "people": self.people}
        arrays |= {_CODES + name: column for name, column in self.codes.items()}
        return arrays | ({} if self.targets is None else {"targets": self.targets})

    def save(self, path: Path) -> None:
        packed = pack(self.arrays, {"format_version": str(FORMAT_VERSION)})
        write_atomically(path, packed, secret=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls._of(unpack(path.read_bytes()))

    @classmethod
    def _of(cls, arrays: Arrays) -> Self:
        codes = {k.removeprefix(_CODES): v for k, v in arrays.items() if k.startswith(_CODES)}
        return cls(
            arrays["inputs"], arrays["labels"], codes, arrays["people"], arrays.get("targets")
        )
