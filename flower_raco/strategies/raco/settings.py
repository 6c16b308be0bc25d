"""The default RaCO-DP's division of the privacy budget, and its defaults for each kind of model.

`FewRoundSettings` has the defaults for a linear or additive model, and chooses one of its
subclasses for any other model. docs/algorithm.md has the values in a table.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from flower_raco.budget import shares_of, with_shares
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Stage
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.strategies.base import (
    Algorithm,
    Fraction,
    Hyperparameter,
    SampleRate,
    Steps,
    StrategySettings,
)
from flower_raco.strategies.descent.settings import DescentSettings, OptimizerName, Schedule
from flower_raco.strategies.raco.few_rounds import RaCOSettings
from flower_raco.strategies.raco.pairs import PairsRaCO

_SHARES = {
    "sizes": 0.06,
    "means": 0.04,
    "moments": 0.06,
    "histogram": 0.22,
    "near_count": 0.03,
    "slopes": 0.09,
    "evaluation": 0.08,
}
"""Each statistic's share of the budget under constraints. The gradients get the rest.

The counts get a large share because the rates of small groups need it. "near_count" is the boundary
count, a soft count of the records near the decision threshold.
"""
_FREE_SHARES = {
    "sizes": 0.02,
    "means": 0.07,
    "moments": 0.07,
    "histogram": 0.02,
    "evaluation": 0.04,
}
"""The budget's shares for a job without constraints, whose counts only report the accuracy."""
_MEANS_WITHOUT_WHITENING = 0.02
"""The feature means' share of the budget if they serve only to find unused one-hot features."""
_INTERACTION_SHARES = {"picked_sizes": 0.02, "pair_residuals": 0.32, "interaction_moments": 0.04}
"""The parts of the gradients' budget that a `pairs` model spends on finding its interactions."""
_SEARCH_START, _SEARCH_END = 0.24, 0.35
"""The shares of the steps after which a `pairs` model begins and ends its search.

By then the residuals show little of the columns' own effects, and most of the steps remain.
"""
_ADAM_IN_FEW_STEPS = {"learning_rate": 0.3, "momentum": 0.5}
"""The defaults if a job chooses Adam for a whitened model, which takes only a few steps."""
_MAX_ADAPTER_SHARE = 0.1
"""A pretrained model that trains at most this share of its parameters counts as adapters."""


class FewRoundSettings(RaCOSettings):
    """The default RaCO-DP's settings, with the defaults for a linear or additive model."""

    steps: Steps = 17
    sample_rate: SampleRate = 1.0
    learning_rate: Hyperparameter = 5.5
    momentum: Fraction = 0.4
    average: Fraction = 0.3
    clip: Hyperparameter | None = None
    optimizer_defaults = DescentSettings.optimizer_defaults | {"adam": _ADAM_IN_FEW_STEPS}

    @classmethod
    def read(cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice) -> StrategySettings:
        chosen = _settings_class(schema, model) if cls is FewRoundSettings else cls
        if chosen is not cls:
            return chosen.read(given, schema, model)
        if model.kind == "mlp" and "epochs" in given and "batch_size" not in given:
            # Epochs of full batches would give too few steps, so use a network's usual samples.
            given = {"sample_rate": NetworkSettings().sample_rate, **given}
        return super().read(given, schema, model)

    @property
    def counts_label_separately(self) -> bool:
        return True

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        shares = dict(_SHARES if constrained else _FREE_SHARES)
        if not self.whitens:
            shares |= {"moments": 0.0, "slopes": 0.0, "means": _MEANS_WITHOUT_WHITENING}
        preliminary = {name: shares.pop(name) for name in ("sizes", "means", "moments")}
        return self.descent_stages(budget, preliminary, **shares)


class PairsSettings(FewRoundSettings):
    """The defaults for a `pairs` model, whose steps also find and whiten its interactions."""

    steps: Annotated[Steps, Field(ge=5)] = 17
    finds_interactions = True

    @property
    def algorithm(self) -> type[Algorithm]:
        return PairsRaCO

    def require_fit(self, schema: Schema) -> None:
        super().require_fit(schema)
        if schema.width > MAX_MOMENTS_WIDTH:
            raise ValueError(
                f"a pairs model may have {MAX_MOMENTS_WIDTH:,} features, and this one has "
                f'{schema.width:,}; declare fewer columns or categories, or use "additive"'
            )

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        first, training, last = super().stages(budget, constrained)
        step = training.releases[0]
        shares = shares_of(step)
        spare = {name: part * shares["gradient"] for name, part in _INTERACTION_SHARES.items()}
        shares["gradient"] -= sum(spare.values())

        def steps(name: str, count: int, *statistics: str) -> Stage:
            more = {statistic: spare[statistic] * self.steps / count for statistic in statistics}
            release = with_shares(step, shares | more).model_copy(update={"name": name})
            return Stage(releases=(release,), count=count)

        start, end = (round(share * self.steps) for share in (_SEARCH_START, _SEARCH_END))
        end = max(end, start + 1)
        return [
            first,
            steps("step", start),
            steps("search_step", end - start, "picked_sizes", "pair_residuals"),
            steps("whitening_step", 1, "interaction_moments"),
            steps("later_step", self.steps - end - 1),
            last,
        ]


class WideSettings(FewRoundSettings):
    """The defaults for a table with too many features to whiten.

    The features' second moments would be too many to send, and too noisy.
    """

    steps: Steps = 77
    optimizer: OptimizerName = "adam"
    learning_rate: Hyperparameter = 0.1
    momentum: Fraction = 0.5
    optimizer_defaults = DescentSettings.optimizer_defaults
    whitens = False


class NetworkSettings(WideSettings):
    """The defaults for a user's own network, which may be deep and so takes many short steps."""

    steps: Steps = 224
    sample_rate: SampleRate = 0.25
    learning_rate: Hyperparameter = 0.02
    momentum: Fraction = 0.9


class AdapterSettings(NetworkSettings):
    """The defaults for adapters or a head on a pretrained model, whose steps are slow to run."""

    steps: Steps = 77
    sample_rate: SampleRate = 0.125
    clip: Hyperparameter | None = 1.0


class FineTuningSettings(AdapterSettings):
    """The defaults for training most of a pretrained model, which needs a low learning rate."""

    learning_rate: Hyperparameter = 0.002


class PerceptronSettings(NetworkSettings):
    """The defaults for the built-in MLP on a table. It is shallow, and can take long steps."""

    steps: Steps = 77
    sample_rate: SampleRate = 1.0
    learning_rate: Hyperparameter = 0.03
    momentum: Fraction = 0.5


class ArrayPerceptronSettings(PerceptronSettings):
    """The defaults for the built-in MLP on arrays, such as images.

    It has more to learn there than on a table.
    """

    learning_rate: Hyperparameter = 0.06
    schedule: Schedule = "cosine"
    average: Fraction = 0.15


def _settings_class(schema: Schema, model: ModelChoice) -> type[FewRoundSettings]:
    """Return the settings class whose defaults suit the model and the data."""
    if schema.interactions:
        return PairsSettings
    if model.kind == "mlp":
        return ArrayPerceptronSettings if schema.input else PerceptronSettings
    trained_share = _trained_share_if_pretrained(model.module)
    if trained_share is not None:
        return AdapterSettings if trained_share <= _MAX_ADAPTER_SHARE else FineTuningSettings
    if not model.family.has_coefficients:
        return NetworkSettings
    return WideSettings if schema.width > MAX_MOMENTS_WIDTH else FewRoundSettings


def _trained_share_if_pretrained(module: Any) -> float | None:
    """Return the share of trained parameters in a model from transformers, peft or timm.

    The result is None for any other model. It is also None for a function that builds a model,
    because the function is not called here.
    """
    layers = module.modules() if hasattr(module, "_modules") else ()
    if not any(hasattr(m, "save_pretrained") or hasattr(m, "pretrained_cfg") for m in layers):
        return None
    trained = sum(tensor.numel() for tensor in module.parameters() if tensor.requires_grad)
    return float(trained / sum(tensor.numel() for tensor in module.parameters()))
