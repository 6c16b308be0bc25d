"""The public state that the coordinator sends to every site in a round."""

from typing import Any, Self

import numpy as np

from flower_raco.core.base.arrays import Floats, pack

LARGEST = 1e12
"""The limit on a broadcast's numbers, so that norms neither overflow nor vanish before clipping."""


class Broadcast:
    """The public state on which a round's sums depend. None of it changes a sensitivity.

    The named parameters describe the model and its loss. Anything else is an argument that a
    statistic declares in `Statistic.arguments`. A site refuses an argument that none declares.

    Args:
        parameters: The model's trained parameters. Sums that need no model may go without.
        prices: The penalties: what predicting each class adds to a record's loss in each stratum.
        basis: The whitening matrix, by which rows are multiplied before gradients are clipped.
        clip: The clipping norm.
        temperature: The factor on the logits in the softmax of the constraints.
        sharpness: The factor on the logits in the cross-entropy.
        shifts: An offset in each class's logit that serves a constraint. The cross-entropy is
            computed without it.
        **arguments: The statistics' arguments, by name. A value of None is left out.
    """

    def __init__(
        self,
        parameters: Floats | None = None,
        prices: Floats | None = None,
        basis: Floats | None = None,
        clip: float = 1.0,
        temperature: float = 1.0,
        sharpness: float = 1.0,
        *,
        shifts: Floats | None = None,
        **arguments: Any,
    ) -> None:
        self.parameters = np.zeros(0) if parameters is None else parameters
        self.prices, self.basis, self.shifts = prices, basis, shifts
        self.clip, self.temperature, self.sharpness = clip, temperature, sharpness
        self.arguments = {name: value for name, value in arguments.items() if value is not None}

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the parameters or arguments named in `changes` have new values."""
        return type(self)(**self._by_name() | changes)

    def to_bytes(self) -> bytes:
        """Serialise the broadcast as the body of a request."""
        given = self._by_name().items()
        sent = {name: value for name, value in given if value is not None and np.size(value)}
        return pack({name: np.asarray(value, np.float64) for name, value in sent.items()})

    def _by_name(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "arguments"}
        return own | self.arguments
