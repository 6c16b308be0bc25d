"""The records as a statistic sees them."""

from functools import cached_property

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Placed, namespace
from flower_raco.core.gradients import clipping, loss
from flower_raco.core.gradients.linear import LinearBatch, WhitenedRows
from flower_raco.core.models.linear import Linear
from flower_raco.core.models.model import Model
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.broadcast import Broadcast


class PlacedRecords:
    """A site's records, placed once where the model computes."""

    def __init__(self, records: Records, model: Model, strata: Strata, site: str) -> None:
        self.model, self.strata, self._records = model, strata, records
        self.inputs = model.hold(records.inputs)
        self.labels, self.weights = model.place(records.labels), model.place(records.weights)
        self.located = model.place(strata.locate(records.labels, records.codes, site))

    @cached_property
    def targets(self) -> Placed:
        return self.model.place(self._records.targets_within(self.strata.schema.span))

    @cached_property
    def codes(self) -> Placed:
        codes = self._records.codes
        return self.model.place(np.stack([codes[name] for name in self.strata.schema.coded]))

    @cached_property
    def weights_by_label(self) -> Placed:
        """With two classes, 1 over the L2 norm of the counts of each row's person in the two.

        With more classes they are the plain weights, which are no larger for any split into two.
        """
        people, labels = self._records.people, self._records.labels
        if len(self.strata.schema.classes) != 2:
            return self.weights
        counts = np.stack([np.bincount(people, labels == label) for label in (0, 1)])
        return self.model.place(1 / exact.lengths(counts[:, people]))


class MicroBatch:
    """One micro-batch under one broadcast. The last axis of each array runs over the rows.

    `trains` says whether the release needs gradients, whose pass may then give the logits too. It
    does even under dropout if there are no prices, since the predictions then steer nothing.
    `is_noised` is false only in a run that claims no privacy.
    """

    def __init__(
        self,
        held: PlacedRecords,
        chosen: Placed,
        broadcast: Broadcast,
        *,
        trains: bool,
        is_noised: bool,
    ) -> None:
        self._held, self._chosen, self._model = held, chosen, held.model
        self._has_one_pass = trains and (
            held.model.predicts_as_it_trains or broadcast.prices is None
        )
        self.broadcast, self.strata, self.is_noised = broadcast, held.strata, is_noised
        self.weights = held.weights[chosen]
        """Each row's weight. The weights of one person's rows add up to at most 1."""
        self.located = held.located[:, chosen]
        """Each row's stratum in each partition."""
        self.xp = namespace(self.weights)
        self._shares: dict[float, Placed] = {}

    def by_partition(self, weights: Placed) -> Placed:
        """What rows of these weights count for in each partition, as (partitions, rows)."""
        return self.xp.stack([weights * each for each in self.strata.weights])

    def by_stratum(self, values: Placed) -> Placed:
        """For each row of values, their exact sum in each stratum, as (strata, rows of values).

        Each is weighted by its record's `predicted_weights`, and by the partition.
        """
        weights, count = self.by_partition(self.predicted_weights), self.strata.count
        terms = (exact.cut(each * weights, exact.BITS) for each in values)
        return self.xp.stack([count_sizes(self.located, each, count) for each in terms], 1)

    @cached_property
    def inputs(self) -> Placed:
        return self._model.picked(self._held.inputs, self._chosen)

    @property
    def features(self) -> CompactRows:
        """A table's encoded rows in double precision, whatever the model."""
        if isinstance(self.inputs, LinearBatch):
            return self.inputs.rows
        rows: CompactRows = self.inputs
        return rows.mapped(lambda kept: self.xp.asarray(kept, dtype=self.xp.float64))

    @cached_property
    def labels(self) -> Placed:
        return self._held.labels[self._chosen]

    @cached_property
    def codes(self) -> Placed:
        """Each row's code in each of the schema's `coded` columns, as (columns, rows)."""
        return self._held.codes[:, self._chosen]

    @property
    def weights_by_label(self) -> Placed:
        """Weights for a sum that keeps one label's rows apart from the others: see `PlacedRecords`."""
        return self._held.weights_by_label[self._chosen]

    @property
    def targets(self) -> Placed:
        """Each row's target for least squares."""
        return self._held.targets[self._chosen]

    @cached_property
    def logits(self) -> Placed:
        return self._forward.logits if self._has_one_pass else self._model.predict(self.inputs)

    @cached_property
    def predicted_weights(self) -> Placed:
        """The weights, with zero for a row whose logits are not finite, so that it adds nothing."""
        finite = self.xp.isfinite(self.logits)
        return self.weights if finite.all() else self.weights * finite.all(0)

    @cached_property
    def softmax_slope(self) -> Placed:
        """Each row's nearness at the broadcast's temperature, as (the schema's outputs, rows)."""
        temperature = self.broadcast.temperature
        if self._has_one_pass:
            return loss.softmax_slope(self._shares_at(temperature))
        return loss.softmax_slope(loss.shares(self.logits, temperature))

    @property
    def whitened(self) -> WhitenedRows:
        """A linear model's rows, with their norms under the broadcast's basis."""
        assert isinstance(self._model, Linear)
        inputs: LinearBatch = self.inputs
        return inputs.whitened(self._model.basis)

    @cached_property
    def gradients(self) -> clipping.Gradients:
        broadcast, priced = self.broadcast, None
        if broadcast.prices is not None and broadcast.prices.any():
            columns = self._model.place(broadcast.prices).T
            prices = self.xp.stack([exact.ordered_sum(each[self.located]) for each in columns])
            priced = loss.Penalties(
                prices, self._shares_at(broadcast.temperature), broadcast.temperature
            )
        return self._forward.backward(
            loss.logit_gradients(self._fitted(), self.labels, broadcast.sharpness, priced)
        )

    def _fitted(self) -> Placed:
        """The shares that the cross-entropy sees: those without the broadcast's shifts."""
        shifts, logits = self.broadcast.shifts, self._forward.logits
        if shifts is None:
            return self._shares_at(self.broadcast.sharpness)
        own = shifts[1:] - shifts[0] if len(logits) == 1 else shifts
        return loss.shares(logits - self._model.place(own)[:, None], self.broadcast.sharpness)

    def _shares_at(self, factor: float) -> Placed:
        """The training pass's `loss.shares` at a factor, worked out once for each."""
        if factor not in self._shares:
            self._shares[factor] = loss.shares(self._forward.logits, factor)
        return self._shares[factor]

    @cached_property
    def _forward(self) -> clipping.Forward:
        return self._model.forward(self.inputs)


def count_sizes(strata: Placed, weights: Placed, count: int) -> Placed:
    """The summed weight in each stratum.

    `strata` locates the records, with a row for each partition. `weights` may have such rows too.
    """
    xp = namespace(strata)
    pairs = zip(strata, xp.broadcast_to(weights, strata.shape), strict=True)
    return sum(xp.bincount(places, each, count) for places, each in pairs)


def count_predictions(
    strata: Placed, predicted: Placed, weights: Placed, shape: tuple[int, int]
) -> Placed:
    """The mass of each stratum that is predicted as each class."""
    return count_sizes(strata * shape[1] + predicted, weights, shape[0] * shape[1]).reshape(shape)
