"""The public state that the coordinator sends to every site in a round."""

from typing import Any, Self

import numpy as np

from flower_raco.core.base.arrays import Floats, pack

LARGEST = 1e12
"""The largest magnitude of a number that the coordinator may send in a round.

A value that must be positive, such as the clipping norm, must also be at least 1 / `LARGEST`.

Within these limits, norms neither overflow nor underflow before clipping.
"""


class Broadcast:
    """The values that the coordinator sends to every site in a round. None affects a sensitivity.

    The named parameters describe the model and its loss. Anything else is an argument that a
    statistic declares in `Statistic.arguments`. A site refuses an argument that no statistic
    declares.

    Args:
        parameters: The model's trained parameters. Omit them if no sum needs the model.
        prices: The constraints' penalties: what predicting each class adds to the loss of a record
            in each stratum (combination of label and groups).
        basis: The whitening matrix, by which rows are multiplied before gradients are clipped.
        clip: The clipping norm.
        temperature: The factor on the logits in the softmax that smooths the constrained rates.
        sharpness: The factor on the logits in the cross-entropy.
        shifts: The logit offset of each class, which the model includes to meet a constraint. It
            is subtracted before the cross-entropy is computed.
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
        """Return a copy with some values replaced.

        Args:
            **changes: The new values, by the names that the constructor takes.
        """
        return type(self)(**self._by_name() | changes)

    def to_bytes(self) -> bytes:
        """Return the broadcast as the body of a request, without its unset or empty values."""
        given = self._by_name().items()
        sent = {name: value for name, value in given if value is not None and np.size(value)}
        return pack({name: np.asarray(value, np.float64) for name, value in sent.items()})

    def _by_name(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "arguments"}
        return own | self.arguments
