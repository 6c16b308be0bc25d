"""The base classes of what the coordinator runs, and the state that its checkpoints keep.

An *analysis* is a training run or a query. In each round it tells the sites what to compute, and
receives the noisy sum of their replies. It declares with `saved` which of its attributes a
checkpoint keeps, so that an interrupted run can be resumed.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from flower_raco.core.base.arrays import Arrays, Floats, with_prefix, without_prefix
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.statistics.broadcast import Broadcast

Sums = Mapping[str, Floats]
"""One round's noisy sums, as an array for each statistic, by the statistic's name."""


class _Saved:
    """A descriptor that registers an attribute's checkpoint key, and supplies its default value."""

    def __init__(self, key: str, default: object) -> None:
        self._key, self._default = key, default

    def __set_name__(self, owner: type["Stateful"], name: str) -> None:
        owner.checkpoint_keys = {**owner.checkpoint_keys, name: self._key}

    def __get__(self, *_: object) -> object:
        return self._default


def saved(key: str, default: float | None = None) -> Any:
    """Declare an attribute of a `Stateful` class that checkpoints keep.

    The attribute may hold a number, an array, a dict of arrays or another `Stateful`. It must have
    a value of that type once the object is built, because `restore` goes by the value's type.

    Args:
        key: The attribute's name in checkpoints. Never change it, since stored checkpoints use it.
            The attribute itself may be renamed freely.
        default: The attribute's value until one is assigned.

    Returns:
        A descriptor, to be assigned to the attribute in the class's body.
    """
    return _Saved(key, default)


class Stateful:
    """An object whose `saved` attributes, and no others, are kept in checkpoints."""

    checkpoint_keys: ClassVar[dict[str, str]] = {}
    """The checkpoint key of each `saved` attribute, by the attribute's name."""

    def state(self) -> Arrays:
        """Return the `saved` attributes as arrays, by key. Nested keys are joined with dots."""
        state: Arrays = {}
        for name, key in self.checkpoint_keys.items():
            value = getattr(self, name)
            value = value.state() if isinstance(value, Stateful) else value
            state |= (
                with_prefix(key, value) if isinstance(value, dict) else {key: np.asarray(value)}
            )
        return state

    def restore(self, state: Arrays) -> None:
        """Set the `saved` attributes from a checkpoint.

        Args:
            state: The arrays that `state()` returned when the checkpoint was written.
        """
        for name, key in self.checkpoint_keys.items():
            match getattr(self, name):
                case Stateful() as inner:
                    inner.restore(without_prefix(state, key))
                case dict():
                    setattr(self, name, without_prefix(state, key))
                case np.ndarray():
                    setattr(self, name, state[key].copy())
                case _:
                    setattr(self, name, state[key].item())


class Analysis(Stateful, ABC):
    """A training run or a query, as the coordinator drives it from round to round.

    It sees only the noisy sums of the sites' replies, so nothing that it does can cost privacy.
    """

    def broadcast(self, release: Release) -> Broadcast:
        """Return the public values, such as model parameters, that the sites need for a round.

        By default the broadcast is empty.

        Args:
            release: The release that the round makes: which noisy sums, over which sample.
        """
        return Broadcast()

    @abstractmethod
    def update(self, release: Release, sums: Sums, round_number: int) -> None:
        """Update the training run or query with the noisy sums that one round produced.

        Args:
            release: The round's release: which noisy sums, over which sample.
            sums: Each statistic's noisy sum over all the sites, by the statistic's name.
            round_number: The number of the round, counted from 1.
        """

    def drop_sites(self, sites: Sequence[str]) -> None:
        """Prepare to continue without sites that have dropped out, as `min_sites` may allow.

        Args:
            sites: The names of the sites that were dropped.
        """


class EvaluatedModel(ABC):
    """What the private evaluation (`Evaluation`) needs to know about the model that it measures.

    The defaults describe a model that was not trained on any of the sites' records.
    """

    @property
    @abstractmethod
    def model(self) -> Floats:
        """The model's parameters."""

    @property
    def effective_parameters(self) -> float:
        """How many parameters were in effect fitted to the sites' records, to judge overfitting."""
        return 0.0

    def overfitting_on_split(self, fitted: float) -> float:
        """Estimate how closely the model was fitted to the people in the evaluation split.

        The evaluation split is the people who are held out at random to measure the model. The
        others form the training split.

        Args:
            fitted: The noisy number of people in the training split.

        Returns:
            The allowance for overfitting, on the scale of `fit_of`: parameters / sqrt(records).
        """
        return 0.0

    def score_moments(self) -> tuple[Floats, Floats] | None:
        """Return the mean and the standard deviation of each class's score, or None if unknown.

        A score is the log-odds of the class's softmax probability. With two classes it is the
        model's single logit. The private evaluation uses these moments to place the bins of its
        histogram of scores.
        """
        return None

    def feature_means(self) -> tuple[Floats, float] | None:
        """Return the features' means and the standard deviation of their noise, or None.

        The means are known only if the noisy sums from which the model was trained included them.
        """
        return None


def split_parts(vector: NDArray[Any], plan: Plan, release: Release) -> Sums:
    """Split a round's flat vector of sums into one array for each statistic.

    Args:
        vector: The sums of all the round's statistics, end to end.
        plan: The run's plan, which gives each statistic's shape.
        release: The round's release, which lists its statistics.

    Returns:
        A view of `vector` for each statistic, in its shape, by the statistic's name.
    """
    spans = plan.spans(release).items()
    return {name: vector[span].reshape(plan.shape(name)) for name, span in spans}
