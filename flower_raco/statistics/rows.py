"""The records as a statistic sees them."""

from functools import cached_property

from flower_raco import exact
from flower_raco.arrays import Placed, namespace
from flower_raco.constraints.cells import Cells
from flower_raco.data.records import Records
from flower_raco.gradients import clipping, loss
from flower_raco.models.model import Model
from flower_raco.statistics.query import Query


class Held:
    """A site's records, placed once where the model computes."""

    def __init__(self, records: Records, model: Model, cells: Cells, site: str) -> None:
        self.model, self.cells, self._records = model, cells, records
        self.inputs = model.hold(records.inputs)
        self.labels, self.weights = model.place(records.labels), model.place(records.weights)
        self.located = model.place(cells.locate(records.labels, records.codes, site))

    @cached_property
    def targets(self) -> Placed:
        return self.model.place(self._records.targets_within(self.cells.schema.span))


class Rows:
    """One micro-batch under one query. Each array has an entry for each row along its last axis.

    `trains` says whether the release needs gradients, whose pass may then give the logits too.
    `is_noised` is false only in a run that claims no privacy.
    """

    def __init__(
        self, held: Held, chosen: Placed, query: Query, *, trains: bool, is_noised: bool
    ) -> None:
        self._held, self._chosen, self._model = held, chosen, held.model
        self._shares_pass = trains and held.model.predicts_as_it_trains
        self.query, self.cells, self.is_noised = query, held.cells, is_noised
        self.weights = held.weights[chosen]
        """Those of one person's rows add up to at most 1."""
        self.located = held.located[:, chosen]
        """Each row's cell in each partition."""
        self.xp = namespace(self.weights)

    @cached_property
    def inputs(self) -> Placed:
        return self._held.inputs[self._chosen]

    @property
    def targets(self) -> Placed:
        """What least squares fits."""
        return self._held.targets[self._chosen]

    @cached_property
    def logits(self) -> Placed:
        return self._forward.logits if self._shares_pass else self._model.predict(self.inputs)

    @cached_property
    def predicted_weights(self) -> Placed:
        """The weights, with zero for a row whose logits are not finite."""
        finite = self.xp.isfinite(self.logits)
        return self.weights if finite.all() else self.weights * finite.all(0)

    @cached_property
    def gradients(self) -> clipping.Gradients:
        query, labels, prices = self.query, self._held.labels[self._chosen], None
        if query.prices is not None and query.prices.any():
            columns = self._model.place(query.prices).T
            prices = self.xp.stack([exact.ordered_sum(each[self.located]) for each in columns])
        logits, backward = self._forward
        return backward(
            loss.logit_gradients(logits, labels, prices, query.temperature, query.sharpness)
        )

    @cached_property
    def _forward(self) -> clipping.Forward:
        return self._model.forward(self.inputs, self.query.basis)
