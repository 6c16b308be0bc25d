"""The base of every analysis, and the way to declare the state that a checkpoint keeps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from flower_raco.core.base.arrays import Arrays, Floats, under, within
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Release
from flower_raco.core.statistics.broadcast import Broadcast


class _Saved:
    def __init__(self, key: str, default: object) -> None:
        self._key, self._default = key, default

    def __set_name__(self, owner: type["Stateful"], name: str) -> None:
        owner.checkpoint_keys = {**owner.checkpoint_keys, name: self._key}

    def __get__(self, *_: object) -> object:
        return self._default


def saved(key: str, default: float | None = None) -> Any:
    """Declare that checkpoints keep an attribute under `key`, which must never change.

    The attribute may be renamed freely. It holds a number, an array, a dict of arrays, or another
    `Stateful`, and must have a value of its kind once the object is built.
    """
    return _Saved(key, default)


class Stateful:
    """An object of which a checkpoint keeps just the attributes that are declared with `saved`."""

    checkpoint_keys: ClassVar[dict[str, str]] = {}

    def state(self) -> Arrays:
        state: Arrays = {}
        for name, key in self.checkpoint_keys.items():
            value = getattr(self, name)
            value = value.state() if isinstance(value, Stateful) else value
            state |= under(key, value) if isinstance(value, dict) else {key: np.asarray(value)}
        return state

    def restore(self, state: Arrays) -> None:
        for name, key in self.checkpoint_keys.items():
            match getattr(self, name):
                case Stateful() as inner:
                    inner.restore(within(state, key))
                case dict():
                    setattr(self, name, within(state, key))
                case np.ndarray():
                    setattr(self, name, state[key].copy())
                case _:
                    setattr(self, name, state[key].item())


class Analysis(Stateful, ABC):
    """A training or a query: it forms each round's broadcast, and takes in the round's total.

    It sees only noisy totals, so nothing that it does can cost privacy.
    """

    def broadcast(self, release: Release) -> Broadcast:
        """The public state that the sites need for this release. By default there is none."""
        return Broadcast()

    @abstractmethod
    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        """Take in the noisy total of one round."""

    def lose(self, sites: Sequence[str]) -> None:
        """Prepare to go on without these sites, in a plan that has `min_sites`."""


class EvaluatedModel(ABC):
    """What an `Evaluation` needs to know about a model.

    The defaults describe a model that was trained on other records than the sites'.
    """

    @property
    @abstractmethod
    def model(self) -> Floats:
        """The model's parameters."""

    @property
    def freedom(self) -> float:
        """The effective number of parameters that were fitted to the sites' records."""
        return 0.0

    def fit_aside(self, fitted: float) -> float:
        """Estimate how closely the model was fitted to the people in the evaluation split.

        Args:
            fitted: The released number of people in the training split.

        Returns:
            The allowance for overfitting, on the scale of `fit_of`.
        """
        return 0.0

    def score_moments(self) -> tuple[Floats, Floats] | None:
        """Return the mean and the standard deviation of each class's score, or None if unknown.

        A score is the log-odds of the class's softmax, which with two classes is the one logit.
        The bins of the histogram of scores are placed by these moments.
        """
        return None

    def feature_means(self) -> tuple[Floats, float] | None:
        """Return the features' means and their noise, if the model's own releases measured them."""
        return None
