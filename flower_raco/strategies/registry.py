"""The strategies that a job can choose in its `[strategy]` section.

Loading any job imports every strategy, and a Flower SuperNode may load a job for each message. So
the strategies write `import scipy`, which loads each of SciPy's slow submodules only on first use.
"""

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
"""The settings class of each strategy, by the `name` and `variant` in a job's `[strategy]`."""


def settings_for(given: Any, schema: Schema, model: ModelChoice) -> StrategySettings:
    """Validate a job's `[strategy]` section, and fill in the defaults for its data and model.

    Args:
        given: The section as a mapping, or an existing settings object. From an object only the
            keys that the user set are kept, because its defaults may have been chosen for another
            model.
        schema: The description of the data.
        model: The job's choice of model.

    Returns:
        The settings of the strategy that the section names. Without a name, that is QOP for a
        regression and RaCO-DP for a classifier.

    Raises:
        ValueError: If the section is invalid, or the strategy cannot train this model on this data.
    """
    if isinstance(given, StrategySettings):
        given = given.given
    if not isinstance(given, Mapping):
        raise ValueError('must be a table of settings, such as {name = "raco"}')
    names = {name: {v: (n, v) for n, v in STRATEGIES if n == name} for name, _ in STRATEGIES}
    variants = pick(given, "name", names, "qop" if schema.range else "raco")
    settings = STRATEGIES[pick(given, "variant", variants, "default")].read(given, schema, model)
    if schema.interactions and not settings.finds_interactions:
        raise ValueError(
            "only the default variant of raco trains a pairs model, which needs data.classes; use "
            'model.kind = "additive"'
        )
    settings.require_fit(schema)
    return settings
