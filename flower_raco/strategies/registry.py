"""Every strategy that a job can name, by its `name` and `variant`."""

from collections.abc import Mapping
from typing import Any

from flower_raco.core.base.settings import pick
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.spec.schema import Schema
from flower_raco.strategies.adaptive_clipping import AdaptiveSettings
from flower_raco.strategies.base import StrategySettings
from flower_raco.strategies.qop.lifted import LiftedSettings
from flower_raco.strategies.qop.settings import ConditionalSettings
from flower_raco.strategies.raco.published import PublishedSettings
from flower_raco.strategies.raco.settings import FewRoundSettings

STRATEGIES: dict[tuple[str, str], type[StrategySettings]] = {
    ("raco", "default"): FewRoundSettings,
    ("raco", "published"): PublishedSettings,
    ("adaptive-clipping", "default"): AdaptiveSettings,
    ("qop", "default"): LiftedSettings,
    ("qop", "published"): ConditionalSettings,
}


def settings_for(given: Any, schema: Schema, model: ModelChoice) -> StrategySettings:
    """Read a `[strategy]` table. Settings that were made for another model are made anew."""
    if isinstance(given, StrategySettings):
        given = given.given
    if not isinstance(given, Mapping):
        raise ValueError("must be a table")
    names = {name: {v: (n, v) for n, v in STRATEGIES if n == name} for name, _ in STRATEGIES}
    variants = pick(given, "name", names, "qop" if schema.range else "raco")
    settings = STRATEGIES[pick(given, "variant", variants, "default")].read(given, schema, model)
    settings.require_fit(schema)
    return settings
