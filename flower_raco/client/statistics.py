"""The sums over records that a site can release. `Plan.sensitivity` bounds each of them."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from flower_raco.arrays import Floats, Placed, namespace, on_host
from flower_raco.constraints.cells import Cells
from flower_raco.constraints.histogram import count_predictions, count_sizes
from flower_raco.data.records import Records
from flower_raco.gradients import clipping, loss
from flower_raco.models.model import Model
from flower_raco.privacy import noise
from flower_raco.privacy.plan import Plan, Release, Statistic
from flower_raco.privacy.randomness import Randomness
from flower_raco.protocol import Query


class Batch:
    """A site's records, placed once where the model computes."""

    def __init__(self, records: Records, model: Model, plan: Plan, cells: Cells, site: str) -> None:
        self.model, self.plan, self.cells = model, plan, cells
        self._people, self._headcount = records.people, records.headcount
        with np.errstate(all="ignore"):
            self.inputs = model.hold(records.inputs)
        self.labels, self.weights = model.place(records.labels), model.place(records.weights)
        self.targets = (
            model.place(records.targets_within(plan.data.span)) if plan.is_lifted else None
        )
        self.located = model.place(cells.locate(records.labels, records.codes, site))

    def sums(self, release: Release, query: Query, randomness: Randomness) -> Floats:
        """The release's exact sums as one vector, over one Poisson sample of people."""
        names, total = [part.statistic for part in release.parts], None
        seed = int(randomness.words(1)[0]) if self.plan.network else 0
        # A warning about one record's numbers would say that the record is there.
        with np.errstate(all="ignore"), self.model.set_to(query.parameters, seed):
            for rows in self._sample(release, randomness):
                sums = _Statistics(self, rows, query, names).joined()
                total = sums if total is None else total + sums
        return np.zeros(noise.length(self.plan, release)) if total is None else on_host(total)

    def noisy_sums(self, release: Release, query: Query, randomness: Randomness) -> Floats:
        exact = self.sums(release, query, randomness)
        return noise.add_noise(exact, self.plan, release, self.plan.site_share, randomness)

    def _sample(self, release: Release, randomness: Randomness) -> Iterator[Placed]:
        """The sample's rows, a micro-batch at a time."""
        if release.wishart and self.plan.data.person:
            # Wishart noise hides one vector, so each person is one of their rows, at random.
            order = np.argsort(self._people, kind="stable")
            people, first, count = np.unique(self._people[order], True, return_counts=True)
            chosen = order[
                first + (count * randomness.uniform(self._headcount)[people]).astype(int)
            ]
        elif release.sample_rate < 1:
            sampled = randomness.uniform(self._headcount) < release.sample_rate
            chosen = np.flatnonzero(sampled[self._people])
        else:
            return self.model.micro_batches(len(self._people))
        rows = self.model.place(chosen)
        return (rows[some] for some in self.model.micro_batches(len(rows)))


class _Statistics:
    """Over some rows, one method for each statistic that a plan can name."""

    def __init__(self, batch: Batch, rows: Placed, query: Query, names: list[Statistic]) -> None:
        self._batch, self._rows, self._query = batch, rows, query
        self._model, self._cells = batch.model, batch.cells
        self._weights, self._located = batch.weights[rows], batch.located[:, rows]
        self._shares_pass = "gradient" in names and batch.model.predicts_as_it_trains
        self._xp, self._names = namespace(self._weights), names

    def joined(self) -> Placed:
        """In double precision, whatever the model's."""
        parts = [getattr(self, name)().ravel() for name in self._names]
        return self._xp.concatenate([self._weights[:0], *parts])

    @cached_property
    def _inputs(self) -> Placed:
        return self._batch.inputs[self._rows]

    @cached_property
    def _forward(self) -> clipping.Forward:
        return self._model.forward(self._inputs, self._query.basis)

    @cached_property
    def _gradients(self) -> clipping.Gradients:
        query, labels, prices = self._query, self._batch.labels[self._rows], None
        if query.prices is not None and query.prices.any():
            columns = self._model.place(query.prices).T
            prices = self._xp.stack([column[self._located].sum(0) for column in columns])
        logits, backward = self._forward
        return backward(
            loss.logit_gradients(logits, labels, prices, query.temperature, query.sharpness)
        )

    @cached_property
    def _logits(self) -> Placed:
        return self._forward.logits if self._shares_pass else self._model.predict(self._inputs)

    @cached_property
    def _finite_weights(self) -> Placed:
        finite = self._xp.isfinite(self._logits)
        return self._weights if finite.all() else self._weights * finite.all(0)

    def sizes(self) -> Placed:
        return count_sizes(self._located, self._weights, self._cells.count)

    def moments(self) -> Placed:
        return self._inputs.moments(self._weights, self._cells.schema.radius)

    def lifted_moments(self) -> Placed:
        """Of z = (features, residual), each of whose two parts is within a norm of 1."""
        assert self._batch.targets is not None
        residuals = (self._batch.targets[self._rows] - self._logits[0]) / self._query.clip
        bounded = self._xp.nan_to_num(residuals).clip(-1, 1)
        return self._inputs.lifted_moments(bounded, self._cells.schema.radius)

    def gradient(self) -> Placed:
        query = self._query
        return clipping.clipped_sum(
            self._gradients, self._weights, query.clip, query.stability or 0
        )

    def clip_count(self) -> Placed:
        threshold = self._query.threshold or self._query.clip
        return clipping.clip_count(self._gradients, self._weights, threshold)

    def histogram(self) -> Placed:
        """Hard predictions, less an equal share for each class, which lowers the sensitivity."""
        predicted, shape = loss.predictions(self._logits), self._cells.shape
        counts = count_predictions(self._located, predicted, self._finite_weights, shape)
        return counts - counts.sum(1)[:, None] / shape[1]

    def soft_histogram(self) -> Placed:
        shares = loss.probabilities(self._query.temperature * self._logits)
        masses = self._xp.nan_to_num(shares) * self._finite_weights
        return self._xp.stack([count_sizes(self._located, m, self._cells.count) for m in masses], 1)
