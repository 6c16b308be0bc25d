"""The records that a statistic sums over, and the model's outputs for them."""

from functools import cached_property

import numpy as np

from flower_raco.core.base import exact
from flower_raco.core.base.arrays import DeviceArray, namespace, sums_by_index
from flower_raco.core.gradients import clipping, decisions, loss
from flower_raco.core.gradients.linear import LinearBatch, WhitenedRows
from flower_raco.core.models.linear import Linear
from flower_raco.core.models.model import Model
from flower_raco.core.records.records import Records
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.broadcast import Broadcast


class PlacedRecords:
    """A site's records, copied once to the device on which the model computes.

    Args:
        records: The encoded records.
        model: The model, which chooses the device.
        strata: The strata in which the records are counted.
        site: The site's name, which is each record's group if a constraint compares sites.
    """

    def __init__(self, records: Records, model: Model, strata: Strata, site: str) -> None:
        self.model, self.strata, self.site, self._records = model, strata, site, records
        self.inputs = model.place_inputs(records.inputs)
        self.labels, self.weights = model.place(records.labels), model.place(records.weights)
        self.located = model.place(strata.locate(records.labels, records.codes, site))

    @cached_property
    def portions(self) -> DeviceArray:
        """Each row's portion of its person."""
        return self.model.place(self._records.portions)

    @cached_property
    def scaled_weights(self) -> DeviceArray:
        """Each row's `data.weight` as a share of its `max`, or 1 if the job has no weights."""
        return self.model.place(self._records.row_weights)

    @cached_property
    def targets(self) -> DeviceArray:
        """Each row's target for least squares, clamped to the label's range."""
        return self.model.place(self._records.targets_within(self.strata.schema.span))

    @cached_property
    def codes(self) -> DeviceArray:
        """Each cell's integer code, such as its category's index, as (coded columns, rows)."""
        codes = self._records.codes
        return self.model.place(np.stack([codes[name] for name in self.strata.schema.coded]))

    @cached_property
    def groups(self) -> list[DeviceArray]:
        """Each row's category index in each of `Strata.group_columns`."""
        return [self.model.place(self._records.codes[name]) for name in self.strata.group_columns]


class MicroBatch:
    """A batch of a round's sampled rows, with the model's outputs and gradients for them.

    The last axis of each array runs over the rows.

    Logits and gradients are computed on first use, and shared by all of a release's statistics.

    Args:
        records: All of the site's records.
        indices: The rows to take, as indices or a slice.
        broadcast: The coordinator's input to the round.
        trains: Whether the release needs gradients. If so, the gradients' forward pass gives the
            logits too. With dropout, that pass is reused only if the request has no constraint
            penalties, since the predictions then have no effect on training.
        is_noised: Whether noise will be added. It is false only in a run that claims no privacy.
        placed: The broadcast's arrays that are on the device already, by name. It is filled as they
            are needed, so that the micro-batches of a round can share one copy.
    """

    def __init__(
        self,
        records: PlacedRecords,
        indices: DeviceArray,
        broadcast: Broadcast,
        *,
        trains: bool,
        is_noised: bool,
        placed: dict[str, DeviceArray],
    ) -> None:
        self._records, self._indices, self._model = records, indices, records.model
        self._placed = placed
        may_share_logits = records.model.predicts_as_it_trains or broadcast.prices is None
        self._has_one_pass = trains and may_share_logits
        self.broadcast, self.strata, self.is_noised = broadcast, records.strata, is_noised
        self.site = records.site
        """The name of the site that holds the rows."""
        self.weights = records.weights[indices]
        """Each row's weight. The weights of one person's rows add up to at most 1."""
        self.located = records.located[:, indices]
        """The index of each row's stratum (its label and groups), as (partitions, rows).

        Each partition is one way of dividing the rows into strata.
        """
        self.xp = namespace(self.weights)
        """The array library of the records: NumPy or torch."""
        self._softmaxes: dict[float, DeviceArray] = {}

    @property
    def portions(self) -> DeviceArray:
        """Each row's portion of its person. Times `scaled_weights`, it gives `weights`."""
        return self._records.portions[self._indices]

    @property
    def scaled_weights(self) -> DeviceArray:
        """Each row's `data.weight` as a share of its `max`, or 1 if the job has no weights."""
        return self._records.scaled_weights[self._indices]

    def by_partition(self, weights: DeviceArray) -> DeviceArray:
        """Return the rows' weights times each partition's weight, as (partitions, rows).

        Args:
            weights: One weight for each row. A row is counted once in each partition, which is one
                way of dividing the rows into strata of label and group.
        """
        if self.strata.weights == [1]:
            return weights[None]
        return self.xp.stack([weights * each for each in self.strata.weights])

    def by_stratum(self, values: DeviceArray) -> DeviceArray:
        """Return the exact weighted sum of some values in each stratum, as (strata, outputs).

        A stratum is a combination of label and groups, and a row is in one stratum of each
        partition. Each value is multiplied by its row's `predicted_weights` and by the partition's
        weight.

        Args:
            values: The values, as (outputs, rows).
        """
        weights, count = self.by_partition(self.predicted_weights), self.strata.count
        terms = (exact.truncate(each * weights, exact.BITS) for each in values)
        return self.xp.stack([count_sizes(self.located, each, count) for each in terms], 1)

    @cached_property
    def inputs(self) -> DeviceArray:
        """The rows' inputs, in the form that the model takes."""
        return self._model.select_batch(self._records.inputs, self._indices)

    @property
    def features(self) -> CompactRows:
        """A table's encoded rows in double precision, whatever the model."""
        if isinstance(self.inputs, LinearBatch):
            return self.inputs.rows
        rows: CompactRows = self.inputs
        return rows.mapped(lambda array: self.xp.asarray(array, dtype=self.xp.float64))

    @cached_property
    def labels(self) -> DeviceArray:
        """The index of each row's class."""
        return self._records.labels[self._indices]

    @cached_property
    def codes(self) -> DeviceArray:
        """Each cell's integer code, such as its category's index, as (coded columns, rows)."""
        return self._records.codes[:, self._indices]

    @property
    def groups(self) -> list[DeviceArray]:
        """Each row's category index in each of `Strata.group_columns`."""
        return [codes[self._indices] for codes in self._records.groups]

    @property
    def targets(self) -> DeviceArray:
        """Each row's target for least squares."""
        return self._records.targets[self._indices]

    @cached_property
    def logits(self) -> DeviceArray:
        """The model's outputs, as an array with one row per logit and one column per record."""
        return self._forward.logits if self._has_one_pass else self._model.predict(self.inputs)

    @property
    def predictions(self) -> DeviceArray:
        """The index of each row's predicted class."""
        return self._model.decisions(self.inputs, self._decision_logits(self.logits))

    @cached_property
    def predicted_weights(self) -> DeviceArray:
        """The rows' weights, but zero where the logits are not finite, so such rows add nothing."""
        finite = self.xp.isfinite(self.logits)
        if self.xp is np and finite.all():  # On a GPU, asking would wait for all its work.
            return self.weights
        return self.weights * finite.all(0)

    @cached_property
    def softmax_slope(self) -> DeviceArray:
        """The softmax slope 4p(1-p) at the broadcast's temperature, as (outputs, rows)."""
        if self._has_one_pass:
            return loss.softmax_slope(self._smoothed_predictions)
        logits = self._decision_logits(self.logits)
        return loss.softmax_slope(loss.tempered_softmax(logits, self.broadcast.temperature))

    @property
    def whitened(self) -> WhitenedRows:
        """A linear model's rows, with the norms that they have after whitening."""
        assert isinstance(self._model, Linear)
        inputs: LinearBatch = self.inputs
        return inputs.whitened(self._model.basis)

    @cached_property
    def gradients(self) -> clipping.Gradients:
        """Each row's unclipped gradient of the cross-entropy plus the constraints' penalties."""
        return self._forward.backward(self.logit_gradients)

    @cached_property
    def logit_gradients(self) -> DeviceArray:
        """The gradient of that loss with respect to each row's logits, as (outputs, rows)."""
        broadcast, penalties, costs = self.broadcast, None, self.strata.schema.costs
        if broadcast.prices is not None and broadcast.prices.any():
            columns = self._on_device("prices").T
            by_class = self.xp.stack([exact.ordered_sum(each[self.located]) for each in columns])
            penalties = loss.Penalties(by_class, self._smoothed_predictions, broadcast.temperature)
        if not (penalties and decisions.decides_by_costs(costs)):
            return loss.logit_gradients(self._fitted(), self.labels, broadcast.sharpness, penalties)
        of_fit = loss.logit_gradients(self._fitted(), self.labels, broadcast.sharpness)
        at_decisions = loss.penalty_gradients(penalties)
        return of_fit + decisions.gradients_at_logits(at_decisions, self._forward.logits, costs)

    def _decision_logits(self, logits: DeviceArray) -> DeviceArray:
        """Return values of which the highest is the prediction, under any costs in the plan."""
        return decisions.decision_logits(logits, self.strata.schema.costs)

    @cached_property
    def _smoothed_predictions(self) -> DeviceArray:
        """The softmax of the training pass's decision logits, at the broadcast's temperature."""
        if not decisions.decides_by_costs(self.strata.schema.costs):
            return self._softmax_at(self.broadcast.temperature)
        logits = self._decision_logits(self._forward.logits)
        return loss.tempered_softmax(logits, self.broadcast.temperature)

    def _fitted(self) -> DeviceArray:
        """Return the probabilities for the cross-entropy, with the logit offsets subtracted."""
        if self.broadcast.shifts is None:
            return self._softmax_at(self.broadcast.sharpness)
        shifts, logits = self._on_device("shifts"), self._forward.logits
        offsets = shifts[1:] - shifts[0] if len(logits) == 1 else shifts
        return loss.tempered_softmax(logits - offsets[:, None], self.broadcast.sharpness)

    def _on_device(self, name: str) -> DeviceArray:
        """Return one of the broadcast's arrays on the model's device. A copy waits for a GPU."""
        if name not in self._placed:
            self._placed[name] = self._model.place(getattr(self.broadcast, name))
        return self._placed[name]

    def _softmax_at(self, factor: float) -> DeviceArray:
        """Return the softmax of `factor` times the training logits, computed once per factor."""
        if factor not in self._softmaxes:
            self._softmaxes[factor] = loss.tempered_softmax(self._forward.logits, factor)
        return self._softmaxes[factor]

    @cached_property
    def _forward(self) -> clipping.Forward:
        return self._model.forward(self.inputs)


def count_sizes(strata: DeviceArray, weights: DeviceArray, count: int) -> DeviceArray:
    """Return the records' total weight in each stratum (combination of label and groups).

    Args:
        strata: The index of each record's stratum, as (partitions, records).
        weights: The records' weights, as (records,) or (partitions, records).
        count: The number of strata in all partitions together.
    """
    if weights.shape != strata.shape:
        weights = namespace(strata).broadcast_to(weights, strata.shape)
    return sum(sums_by_index(*pair, count) for pair in zip(strata, weights, strict=True))


def count_predictions(
    strata: DeviceArray, predicted: DeviceArray, weights: DeviceArray, shape: tuple[int, int]
) -> DeviceArray:
    """Return the records' total weight by stratum (label and groups) and by predicted class.

    A partition is one way to group the records, such as by sex or by age band. Each record is
    counted once in every partition.

    Args:
        strata: The index of each record's stratum, as (partitions, records).
        predicted: The index of each record's predicted class.
        weights: The records' weights, as (records,) or (partitions, records).
        shape: The shape of the result: (strata, classes).
    """
    return count_sizes(strata * shape[1] + predicted, weights, shape[0] * shape[1]).reshape(shape)
