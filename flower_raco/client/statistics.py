"""The sums over records that a site can release. `Plan.sensitivity` bounds each of them."""

from functools import cached_property

import numpy as np

from flower_raco.arrays import Floats, Ints
from flower_raco.constraints.cells import Cells
from flower_raco.constraints.histogram import count_predictions, count_sizes
from flower_raco.data.records import Records
from flower_raco.gradients import loss
from flower_raco.gradients.linear import Inputs
from flower_raco.privacy.noise import Sums
from flower_raco.privacy.plan import Release
from flower_raco.privacy.randomness import Randomness
from flower_raco.protocol import Query


class Batch:
    """Records, with what stays the same about them from round to round."""

    def __init__(self, records: Records, cells: Cells, site: str) -> None:
        self.records, self.cells, self.site = records, cells, site
        self._whitened: tuple[Floats, Inputs] | None = None

    def sums(self, release: Release, query: Query, randomness: Randomness) -> Sums:
        """The release's exact sums, over one Poisson sample of people."""
        batch = self
        if release.sample_rate < 1:
            chosen = randomness.uniform(self.records.headcount) < release.sample_rate
            batch = Batch(self.records.of_people(chosen), self.cells, self.site)
        # A warning about one record's numbers would say that the record is there.
        with np.errstate(all="ignore"):
            statistics = _Statistics(batch, query)
            return {part.statistic: getattr(statistics, part.statistic)() for part in release.parts}

    @cached_property
    def located(self) -> Ints:
        return self.cells.locate(self.records.labels, self.records.codes, self.site)

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.records.inputs)

    def inputs_in(self, basis: Floats | None) -> Inputs:
        """Rows are whitened before clipping: a matrix applied to the sum would amplify rounding."""
        if basis is None:
            return self.inputs
        if self._whitened is None or not np.array_equal(self._whitened[0], basis):
            self._whitened = basis, Inputs(self.records.inputs @ basis)
        return self._whitened[1]


class _Statistics:
    """One method for each statistic that a plan can name."""

    def __init__(self, batch: Batch, query: Query) -> None:
        self._batch, self._query = batch, query
        self._weights, self._cells = batch.records.weights, batch.cells

    @cached_property
    def _logits(self) -> Floats:
        return self._query.parameters @ self._batch.records.inputs.T

    @cached_property
    def _finite_weights(self) -> Floats:
        weights: Floats = self._weights * np.isfinite(self._logits).all(axis=0)
        return weights

    def sizes(self) -> Floats:
        return count_sizes(self._batch.located, self._weights, self._cells.count)

    def moments(self) -> Floats:
        return self._batch.inputs.moments(self._weights, self._cells.schema.radius)

    def gradient(self) -> Floats:
        query, labels = self._query, self._batch.records.labels
        table = np.zeros(self._cells.shape) if query.prices is None else query.prices
        prices = table.T.take(self._batch.located, axis=1).sum(axis=1)
        each = loss.logit_gradients(
            self._logits, labels, prices, query.temperature, query.sharpness
        )
        return self._batch.inputs_in(query.basis).clipped_sum(each, self._weights, query.clip)

    def histogram(self) -> Floats:
        """Hard predictions, less an equal share for each class, which lowers the sensitivity."""
        predicted, shape = loss.predictions(self._logits), self._cells.shape
        counts = count_predictions(self._batch.located, predicted, self._finite_weights, shape)
        centred: Floats = counts - counts.mean(axis=1, keepdims=True)
        return centred

    def soft_histogram(self) -> Floats:
        shares = loss.probabilities(self._query.temperature * self._logits)
        masses = np.nan_to_num(shares) * self._finite_weights
        located, count = self._batch.located, self._cells.count
        return np.stack([count_sizes(located, mass, count) for mass in masses], axis=1)
