"""Every strategy that a job can name, by its `name` and `variant`."""

from collections.abc import Mapping
from typing import Any

from flower_raco.data.schema import Schema
from flower_raco.models.choice import ModelChoice
from flower_raco.registry import Registry
from flower_raco.settings import pick
from flower_raco.strategies.base import StrategySettings

STRATEGIES = Registry[tuple[str, str], StrategySettings](__package__)
STRATEGIES["raco", "default"] = ".raco.settings:FewRoundSettings"
STRATEGIES["raco", "published"] = ".raco.published:PublishedSettings"
STRATEGIES["adaptive-clipping", "default"] = ".adaptive_clipping:AdaptiveSettings"
STRATEGIES["qop", "default"] = ".qop:LiftedSettings"
STRATEGIES["qop", "published"] = ".qop_settings:ConditionalSettings"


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
