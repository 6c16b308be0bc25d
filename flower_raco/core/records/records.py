"""Encoded records, and the snapshot file in which a site stores them between messages."""

import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from flower_raco.core.base import migrations
from flower_raco.core.base.arrays import (
    Arrays,
    Floats,
    Ints,
    Mask,
    pack,
    with_prefix,
    without_prefix,
)
from flower_raco.core.base.files import SECRET_BYTES, write_atomically, write_secret_once
from flower_raco.core.base.settings import require_format
from flower_raco.core.records.rows import CompactRows

SNAPSHOT_VERSION = 2
"""The format version of new snapshots, the files in which a site stores encoded records."""
_CODES, _ROWS = "codes/", "rows"

Encoded = CompactRows | NDArray[Any]
"""A model's inputs: rows of features, `data.input` arrays, or an external model's outputs."""


@dataclass(frozen=True, eq=False)
class Records:
    """A table's usable rows, encoded as arrays with one entry for each row."""

    inputs: Encoded
    """What the model takes for each row."""
    labels: Ints
    """The index of each row's class. For regression, all are 0."""
    codes: dict[str, Ints]
    """Each row's code in each of the schema's `coded` columns, such as its category's index."""
    people: Ints
    """The number of each row's person, from 0. Without `person`, each row is a separate person."""
    targets: Floats | None = None
    """Each row's numeric label for regression, or None for classification."""
    secret: bytes = field(default=b"", repr=False)
    """The key of the random split that holds people out for evaluation.

    It is stored with the snapshot, so it lasts exactly as long as the numbering of the people.
    """
    scaled_weights: Floats | None = None
    """Each row's `data.weight` as a share of its `max`, or None if the job has no weights."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def portions(self) -> Floats:
        """Each row's portion of its person: 1 divided by the number of rows that the person has."""
        return 1 / np.bincount(self.people)[self.people]

    @property
    def row_weights(self) -> Floats:
        """Each row's scaled weight, which is 1 if the job has no weights."""
        return np.ones(len(self)) if self.scaled_weights is None else self.scaled_weights

    @cached_property
    def weights(self) -> Floats:
        """Each row's weight in a sum: its portion of its person, times any scaled weight.

        A person's total weight is then at most 1, which bounds what the person adds to any sum.
        """
        return self.portions if self.scaled_weights is None else self.portions * self.scaled_weights

    @property
    def headcount(self) -> int:
        """The number of people."""
        return int(self.people.max(initial=-1)) + 1

    def of_people(self, chosen: Mask) -> Self:
        """Return the records of some people, who are renumbered from 0. The `secret` is not kept.

        Args:
            chosen: A mask with one entry for each person.
        """
        rows = np.flatnonzero(chosen[self.people])
        renumbered = np.cumsum(chosen) - 1
        codes = {name: column[rows] for name, column in self.codes.items()}
        targets = None if self.targets is None else self.targets[rows]
        people = renumbered[self.people[rows]]
        scaled = None if self.scaled_weights is None else self.scaled_weights[rows]
        return type(self)(
            self.inputs[rows], self.labels[rows], codes, people, targets, scaled_weights=scaled
        )

    def in_runs_of(self, rows: int) -> Self:
        """Return the same rows, with each run of consecutive ones as one person's.

        Args:
            rows: The length of a run. With 1, each row is a separate person.
        """
        return replace(self, people=np.arange(len(self)) // max(rows, 1))

    def with_codes(self, column: str, codes: Ints) -> Self:
        """Return the same records with one more column that can define groups.

        Args:
            column: The column's name.
            codes: The index of each row's category in that column.
        """
        return replace(self, codes={**self.codes, column: codes})

    def targets_within(self, span: tuple[float, float]) -> Floats:
        """Return the targets for least squares.

        Args:
            span: The range to which numeric labels are clamped. Two classes become its two ends.
        """
        return np.take(span, self.labels) if self.targets is None else self.targets.clip(*span)

    def without_rows(self) -> Self:
        """Return records with the same columns and no rows."""
        return self.of_people(np.zeros(self.headcount, dtype=bool))

    def synthetic_row(self) -> Self:
        """Return records with the same columns and one synthetic row of zeros, at full weight."""

        def zeros(array: NDArray[Any]) -> NDArray[Any]:
            return np.zeros((1, *array.shape[1:]), array.dtype)

        inputs = self.inputs
        if isinstance(inputs, CompactRows):
            places, values = zeros(inputs.places.T).T, zeros(inputs.values.T).T
            inputs = replace(inputs, numbers=zeros(inputs.numbers), places=places, values=values)
        else:
            inputs = zeros(inputs)
        codes = {name: zeros(column) for name, column in self.codes.items()}
        targets = None if self.targets is None else zeros(self.targets)
        scaled = None if self.scaled_weights is None else np.ones(1)
        return type(self)(
            inputs, zeros(self.labels), codes, zeros(self.people), targets, scaled_weights=scaled
        )

    @property
    def arrays(self) -> Arrays:
        """All the records' arrays, under their names in the file that `save` writes."""
        arrays: Arrays = {"labels": self.labels, "people": self.people}
        arrays |= {_CODES + name: column for name, column in self.codes.items()}
        arrays |= {} if self.targets is None else {"targets": self.targets}
        arrays |= {} if self.scaled_weights is None else {"scaled_weights": self.scaled_weights}
        if not isinstance(self.inputs, CompactRows):
            return arrays | {"inputs": self.inputs}
        return arrays | with_prefix(_ROWS, {k: np.asarray(v) for k, v in vars(self.inputs).items()})

    def save(self, path: Path, *, replaces: bool = False) -> None:
        """Write the records to a file (a snapshot), unless the file already exists.

        The file also gets a fresh `secret`: the key of the random split that holds people out for
        evaluation.

        A slow enrolment may finish after its retry has started a run. Overwriting the snapshot
        would then change that run's random split.

        Args:
            path: The snapshot's file, which only its owner can read.
            replaces: Whether to overwrite an existing snapshot. Set it only for records that are
                never split at random.
        """
        metadata = {
            "format_version": str(SNAPSHOT_VERSION),
            "secret": secrets.token_hex(SECRET_BYTES),
        }
        if replaces:
            write_atomically(path, pack(self.arrays, metadata), secret=True)
        else:
            write_secret_once(path, pack(self.arrays, metadata))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Return the records in a file that `save` wrote, in any supported format version.

        Args:
            path: The snapshot's file.
        """
        with safe_open(path, "numpy") as file:
            version = file.metadata()["format_version"]
            require_format(version, path, SNAPSHOT_VERSION)
            secret = _secret_in(file.metadata())
            arrays: Arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        arrays = migrations.snapshot(arrays) if version == "1" else arrays
        rows = without_prefix(arrays, _ROWS)
        inputs: Encoded = CompactRows(int(rows.pop("width")), **rows) if rows else arrays["inputs"]
        codes = {k.removeprefix(_CODES): v for k, v in arrays.items() if k.startswith(_CODES)}
        targets, scaled = arrays.get("targets"), arrays.get("scaled_weights")
        return cls(inputs, arrays["labels"], codes, arrays["people"], targets, secret, scaled)


def secret_of(path: Path) -> bytes:
    """Return the key of the random evaluation split from a file of records, without loading them.

    Args:
        path: The snapshot's file.
    """
    with safe_open(path, "numpy") as file:
        return _secret_in(file.metadata())


def _secret_in(metadata: dict[str, str]) -> bytes:
    """Return the random split's key from a records file's metadata, or b"" if there is none."""
    return bytes.fromhex(metadata.get("secret", ""))
