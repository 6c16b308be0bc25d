"""What a stopped training of version 0.2 or before needs to finish on the releases it paid for.

Its steps hold no near counts or slopes, its job had other defaults, and its checkpoint holds the
state of another dual step. It goes on by `ByBiases`, with densities that are guessed.
"""

from typing import Any

import numpy as np

from flower_raco.arrays import Arrays, Floats
from flower_raco.strategies.base import StrategySettings
from flower_raco.strategies.descent_settings import DescentSettings
from flower_raco.strategies.raco.boundary import LEAST_DENSITY
from flower_raco.strategies.raco.settings import FewRoundSettings, NetworkSettings

_ANY = {"schedule": "late", "average": 0.3, "temperature": 1.0}
_LINEAR = {"steps": 56, "learning_rate": 2.75, "momentum": 0.3}
_WIDE = {"steps": 112, "learning_rate": 0.06, "momentum": 0.8}
_NETWORK = {"steps": 224, "sample_rate": 0.25, "learning_rate": 0.02, "momentum": 0.9}
_MOVED = {
    "sizes": "dual.sizes",
    "total": "dual.total",
    "tracker.rates": "dual.tracker.rates",
    "tracker.variance": "dual.tracker.variance",
}
"""For each of today's keys in a checkpoint, the earlier one."""


def defaults_of(settings: StrategySettings) -> dict[str, Any]:
    """The keys whose defaults were others, with the values that they had."""
    if not isinstance(settings, FewRoundSettings):
        return {}
    is_network = isinstance(settings, NetworkSettings)
    defaults = _ANY | (_NETWORK if is_network else _LINEAR if settings.whitens else _WIDE)
    if settings.optimizer != type(settings).model_fields["optimizer"].default:
        defaults |= DescentSettings.rates[settings.optimizer]
    return defaults


def converted(state: Arrays, fresh: Arrays) -> Arrays:
    """An algorithm's saved state in today's form. `fresh` is its state before the first round."""
    state = {"geometry.boldness": np.asarray(1.0)} | state  # It is new in format 5.
    if "dual.total" not in state:
        return state
    # Prices were counted as sites get them, and a multiplier was half the gap between two.
    unit = fresh["boundary.temperature"] / 4
    rescaled = {
        "dual.prices": unit * state["dual.prices"],
        "dual.multipliers": 2 * unit * state["dual.multipliers"],
    }
    return fresh | state | rescaled | {key: state[old] for key, old in _MOVED.items()}


def guessed_densities(mass: Floats, logits: int) -> Floats:
    """The densities that strata with these predictions would have if their logits were logistic."""
    rates = (mass / mass.sum(axis=1, keepdims=True))[:, -logits:]
    densities: Floats = np.maximum(rates * (1 - rates), LEAST_DENSITY)
    return densities
