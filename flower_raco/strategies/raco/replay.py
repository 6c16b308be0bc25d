"""Estimates how far the privacy noise has moved a linear model, by replaying its steps.

A *replica* is an imagined run that gets each step's gradient with fresh noise added. It reads no
records, so the loss is replaced by a quadratic around the real run's model. With `deviation` for
the replica's model minus the real one, in the whitened space:

    replica's gradient - gradient = curvature * deviation @ covariance + noise + error * gradient

`error` stands for the noise in the whitening matrix, which lengthens some steps and shortens
others. The replica then moves as the real run does: with the same momentum and step size, through
the shrinkage of the shape functions and the projection of the monotone columns. It also decides
for itself which rare categories count as unused. The replicas' final deviations are draws of the
noise in the model. Only released values are used, so none of this costs privacy.
"""

import math
from collections.abc import Callable

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Arrays, Floats, Mask
from flower_raco.strategies.descent.optimizer import Optimizer
from flower_raco.strategies.descent.unused_features import UnusedFeatures, evidence_limit
from flower_raco.strategies.monotone import MonotoneProjection
from flower_raco.strategies.raco.geometry import ShapeShrinkage, WhitenedGeometry

_REPLICAS, _FEW_REPLICAS = 64, 16
"""The number of replicas, usually and for a costly model. 64 give a spread to within 9%."""
_MANY_PARAMETERS, _MANY_INEQUALITIES = 2**12, 150
"""The sizes above which a model is costly to replay."""
_MAX_PARAMETERS = 2**15
"""A model with more parameters is not replayed, since every checkpoint would hold the replicas."""
_CURVATURE = 0.06
"""The curvature that pulls a replica back, for two balanced classes.

It is half the loss's usual curvature, because a clipped gradient does not grow with the error.
"""
_STEP_ERROR = 0.2
"""By what share another run's whitening matrix lengthens or shortens the steps along a feature."""
_PENALTY_FACTOR = 1.3
"""How much the noise grows while penalties act, since they follow noisy counts themselves."""
_COUNT_NOISE = 0.6
"""The share of a count's noise with which a replica decides again whether a feature is unused.

The real count has its noise already, so with all of it many empty categories would come into use.
"""


class NoiseReplay(Stateful):
    """Follows a whitened run with replicas that differ from it by fresh noise.

    The replicas are kept in the model's own parameter space, so the whitening matrix may change.

    Args:
        optimizer: The run's optimizer. This and the other parts are only read.
        geometry: The whitened space in which the run steps.
        shrinkage: What keeps the run's shape functions straight.
        unused: The one-hot features that the run takes to be unused.
    """

    kept: Arrays = saved("kept")
    """The replicas' state. It is empty if the run has not been followed from its first step.

    "velocity", "moves" and "average" are each replica's deviations in the momentum, in the sum of
    the proposed moves and in the mean iterate, as (replicas, logits, features). "margins" is from
    `TypicalRow`. "evidence" is the sum of the real gradients in units of their noise, and "peak" is
    each feature's highest length of that sum, over the root of the number of "steps" until then.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        geometry: WhitenedGeometry,
        shrinkage: ShapeShrinkage,
        unused: UnusedFeatures,
    ) -> None:
        self._optimizer, self._geometry = optimizer, geometry
        self._shrinkage, self._unused, self.kept = shrinkage, unused, {}

    @property
    def is_following(self) -> bool:
        """Whether the replicas have followed the run from its first step."""
        return bool(self.kept)

    def begin(self, margins: Floats, projection: MonotoneProjection) -> None:
        """Start the replicas at the run's own parameters, unless the model is too large.

        Args:
            margins: How far each feature's count is from making it unused, as in `TypicalRow`.
            projection: What keeps the monotone columns in order.
        """
        parameters = self._optimizer.parameters
        if parameters.size > _MAX_PARAMETERS:
            return
        is_costly = parameters.size > _MANY_PARAMETERS or projection.count > _MANY_INEQUALITIES
        shape = (_FEW_REPLICAS if is_costly else _REPLICAS, *parameters.shape)
        self.kept = {name: np.zeros(shape) for name in ("velocity", "moves", "average")}
        self.kept |= {"margins": margins, "evidence": np.zeros(parameters.shape)}
        self.kept |= {"peak": np.zeros(len(margins)), "steps": np.asarray(0)}

    def step(
        self,
        gradient: Floats,
        noise: Floats,
        curvatures: Floats,
        projection: MonotoneProjection,
        is_penalised: bool,
    ) -> None:
        """Move the replicas, once the run has found its step's direction and before it moves.

        Args:
            gradient: The mean gradient that the run follows, as (logits, features).
            noise: The standard deviation of the noise in each of its entries.
            curvatures: The loss's curvature for each logit, from `logit_curvatures`.
            projection: What keeps the monotone columns in order.
            is_penalised: Whether the constraints' penalties act on this step.
        """
        kept, optimizer, geometry = self.kept, self._optimizer, self._geometry
        shape, steps = kept["moves"].shape, int(kept["steps"]) + 1
        gain = optimizer.learning_rate * np.asarray(geometry.step_scale)
        # A run shortens steps that overshoot, so no replica may be pulled back past the run.
        pull = np.minimum(_CURVATURE * curvatures[:, None], 1 / gain)
        deviations = self._deviations(optimizer.parameters, self._iterates, projection)
        whitened = _by_rows(geometry.whitened, deviations)
        change = pull * _by_rows(lambda rows: rows @ geometry.covariance, whitened)
        change[..., -1] += pull[:, 0] * whitened[..., -1]  # The constant has no variance.
        change += (_PENALTY_FACTOR if is_penalised else 1) * noise * _normal(shape, steps)
        change += _STEP_ERROR * gradient * _normal(shape, 0)  # It is the same in every step.

        change, momentum = _by_rows(geometry.unwhitened, change), optimizer.settings.momentum
        kept["velocity"] = momentum * kept["velocity"] + change
        kept["moves"] = kept["moves"] + gain * (change + momentum * kept["velocity"])
        kept["average"] = optimizer.averaged(kept["average"], self._iterates)
        kept["evidence"] = kept["evidence"] + gradient / np.where(noise > 0, noise, np.inf)
        strength = np.linalg.norm(kept["evidence"], axis=0) / math.sqrt(steps)
        kept["peak"], kept["steps"] = np.maximum(kept["peak"], strength), np.asarray(steps)

    def draws(self, projection: MonotoneProjection) -> Floats | None:
        """Return each replica's model minus the run's, or None if the run was not followed.

        Args:
            projection: What keeps the monotone columns in order.

        Returns:
            An array of shape (replicas, logits, features).
        """
        if not self.is_following:
            return None
        replicas, logits, width = self.kept["average"].shape
        noise = _COUNT_NOISE * np.random.default_rng([0, 1]).normal(size=(2, replicas, 1, width))
        is_unused = self.kept["margins"] + noise[0] < 0
        is_unused &= self.kept["peak"] + noise[1] < math.sqrt(evidence_limit(logits))
        average = self._optimizer.average
        return self._deviations(average, self.kept["average"], projection, is_unused)

    @property
    def _iterates(self) -> Floats:
        """Each replica's iterate minus the run's."""
        geometry = self._geometry
        moves = _by_rows(geometry.whitened, self.kept["moves"])
        shrunk = self._shrinkage.response(moves, geometry.covariance.diagonal())
        return -_by_rows(geometry.unwhitened, shrunk)

    def _deviations(
        self,
        iterate: Floats,
        offsets: Floats,
        projection: MonotoneProjection,
        is_unused: Mask | None = None,
    ) -> Floats:
        """Return the models that `iterate + offsets` stand for, minus the model of `iterate`.

        `is_unused` marks each replica's unused features. By default they are the run's.
        """
        of_run = np.isin(np.arange(iterate.shape[-1]), self._unused.features)

        def model(parameters: Floats, mask: Mask) -> Floats:
            return projection.exact(self._unused.with_unused(projection.nearest(parameters), mask))

        of_replicas = of_run if is_unused is None else is_unused
        return model(iterate + offsets, of_replicas) - model(iterate, of_run)


def _by_rows(product: Callable[[Floats], Floats], replicas: Floats) -> Floats:
    """Apply a matrix product to all replicas at once. NumPy would read the matrix once for each."""
    return product(replicas.reshape(-1, replicas.shape[-1])).reshape(replicas.shape)


def _normal(shape: tuple[int, ...], seed: int) -> Floats:
    """Return standard normal numbers from a fixed seed, so that a resumed run repeats them."""
    return np.random.default_rng(seed).standard_normal(shape)
