"""Encoded records, and the snapshot in which a site keeps them between messages."""

import secrets
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from flower_raco.core.base import migrations
from flower_raco.core.base.arrays import Arrays, Floats, Ints, Mask, pack, under, within
from flower_raco.core.base.files import SECRET_BYTES, write_atomically, write_secret_once
from flower_raco.core.base.settings import require_format
from flower_raco.core.records.rows import CompactRows

SNAPSHOT_VERSION = 2
"""The format of a snapshot."""
_CODES, _ROWS = "codes/", "rows"

Encoded = CompactRows | NDArray[Any]
"""A table's rows of features, each ending in a constant 1, or the arrays of `data.input`."""


@dataclass(frozen=True, eq=False)
class Records:
    """A table's usable rows, encoded as arrays with one entry for each row."""

    inputs: Encoded
    labels: Ints
    codes: dict[str, Ints]
    """Each row's code in each of the schema's `coded` columns, such as its category's index."""
    people: Ints
    """Whom each row is about, numbered from 0. Without `person`, each row is someone else."""
    targets: Floats | None = None
    """The labels of a regression, whose rows are all of class 0."""
    secret: bytes = field(default=b"", repr=False)
    """What the coins that set people aside are drawn from. It lasts just as long as their order."""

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

    def with_codes(self, column: str, codes: Ints) -> Self:
        """The same records, with one more column that defines groups."""
        return replace(self, codes={**self.codes, column: codes})

    def targets_within(self, span: tuple[float, float]) -> Floats:
        """What least squares fits: numbers clamped to the span, or two classes as its ends."""
        return np.take(span, self.labels) if self.targets is None else self.targets.clip(*span)

    def nobody(self) -> Self:
        """Records with the same columns and no rows."""
        return self.of_people(np.zeros(self.headcount, dtype=bool))

    def stand_in(self) -> Self:
        """One made-up row of zeros, in the same columns."""

        def zeros(array: NDArray[Any]) -> NDArray[Any]:
            return np.zeros((1, *array.shape[1:]), array.dtype)

        if isinstance(rows := self.inputs, CompactRows):
            entries = zeros(rows.places.T).T, zeros(rows.values.T).T
            inputs: Encoded = CompactRows(
                rows.width, zeros(rows.numbers), rows.numbers_at, *entries
            )
        else:
            inputs = zeros(rows)
        codes = {name: zeros(column) for name, column in self.codes.items()}
        targets = None if self.targets is None else zeros(self.targets)
        return type(self)(inputs, zeros(self.labels), codes, zeros(self.people), targets)

    @property
    def arrays(self) -> Arrays:
        """All the arrays, by their names in a snapshot."""
        arrays: Arrays = {"labels": self.labels, "people": self.people}
        arrays |= {_CODES + name: column for name, column in self.codes.items()}
        arrays |= {} if self.targets is None else {"targets": self.targets}
        if not isinstance(self.inputs, CompactRows):
            return arrays | {"inputs": self.inputs}
        kept = {
            each.name: np.asarray(getattr(self.inputs, each.name)) for each in fields(CompactRows)
        }
        return arrays | under(_ROWS, kept)

    def save(self, path: Path, *, replaces: bool = False) -> None:
        """Write a snapshot of the records with a fresh `secret`, unless there is one already.

        A slow enrolment may end after its retry has begun a run, whose coins must not change.

        Args:
            path: The snapshot's file.
            replaces: Whether to write over an earlier snapshot, for a table that has no coins.
        """
        notes = {"format_version": str(SNAPSHOT_VERSION), "secret": secrets.token_hex(SECRET_BYTES)}
        if replaces:
            write_atomically(path, pack(self.arrays, notes), secret=True)
        else:
            write_secret_once(path, pack(self.arrays, notes))

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "numpy") as file:
            require_format(file.metadata()["format_version"], path, SNAPSHOT_VERSION)
            secret = _secret_in(file.metadata())
            arrays: Arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        arrays = migrations.snapshot(arrays)
        rows = within(arrays, _ROWS)
        inputs: Encoded = CompactRows(int(rows.pop("width")), **rows) if rows else arrays["inputs"]
        codes = {k.removeprefix(_CODES): v for k, v in arrays.items() if k.startswith(_CODES)}
        return cls(inputs, arrays["labels"], codes, arrays["people"], arrays.get("targets"), secret)


def secret_of(path: Path) -> bytes:
    """The `secret` of a snapshot's records, without loading those.

    Args:
        path: The snapshot's file.
    """
    with safe_open(path, "numpy") as file:
        return _secret_in(file.metadata())


def _secret_in(notes: dict[str, str]) -> bytes:
    return bytes.fromhex(notes.get("secret", ""))
