"""From the `[strategy]` table to the settings that it names."""

from collections.abc import Mapping
from typing import Any

from flower_raco.data.schema import Schema
from flower_raco.job.descent import AdaptiveSettings, DescentSettings, in_steps
from flower_raco.job.qop import ConditionalSettings, LiftedSettings
from flower_raco.job.raco import FewRoundSettings, NetworkSettings, PublishedSettings, WideSettings
from flower_raco.job.strategy import StrategySettings
from flower_raco.models.choice import ModelChoice
from flower_raco.settings import pick
from flower_raco.statistics.base import MAX_MOMENTS_WIDTH

STRATEGIES: dict[str, dict[str, type[StrategySettings]]] = {
    "raco": {"default": FewRoundSettings, "published": PublishedSettings},
    "adaptive-clipping": {"default": AdaptiveSettings},
    "qop": {"default": LiftedSettings, "published": ConditionalSettings},
}


def settings_for(given: Any, schema: Schema, model: ModelChoice) -> StrategySettings:
    """Defaults depend on the model, so settings that were made for another are made anew."""
    if isinstance(given, StrategySettings):
        given = given.given
    if not isinstance(given, Mapping):
        raise ValueError("must be a table")
    usual = "qop" if schema.range else "raco"
    kind = pick(given, "variant", pick(given, "name", STRATEGIES, usual), "default")
    if kind is FewRoundSettings and not model.is_linear:
        kind = NetworkSettings
    elif kind is FewRoundSettings and schema.width > MAX_MOMENTS_WIDTH:
        kind = WideSettings
    if issubclass(kind, DescentSettings):
        given = in_steps(dict(given), schema.rows, kind.model_fields["sample_rate"].default)
    elif not model.is_linear:
        raise ValueError("qop fits only the linear model")
    settings = kind.model_validate(given)
    settings.require_fit(schema)
    return settings
