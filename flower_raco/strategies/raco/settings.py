"""The settings of the default RaCO-DP, for each kind of model, and how they divide the budget."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from flower_raco.core.base.settings import Fraction, SampleRate, Setting, Steps
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.privacy.plan import Stage
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.base import MAX_MOMENTS_WIDTH
from flower_raco.strategies.base import Algorithm, StrategySettings
from flower_raco.strategies.descent.settings import DescentSettings, OptimizerName, Rates, Schedule

SHARES = {
    "sizes": 0.06,
    "means": 0.04,
    "moments": 0.06,
    "histogram": 0.22,
    "near_count": 0.03,
    "slopes": 0.09,
    "check": 0.08,
}
"""The shares of the budget beside the gradient's. Counts get much, since small groups need it."""
FREE_SHARES = {"sizes": 0.02, "means": 0.07, "moments": 0.07, "histogram": 0.02, "check": 0.04}
"""The shares where there is no constraint, and counts only serve to report the accuracy."""
_MEANS_WITHOUT_WHITENING = 0.02
"""The means' share where they centre nothing, and only find the unused slots."""
_ADAPTERS_SHARE = 0.1
"""A model that trains no more of its parameters than this is taken to train adapters or a head."""


class FewRoundSettings(DescentSettings):
    """The settings of the default RaCO-DP: a survey, whitened full-batch steps, and a check."""

    name: Literal["raco"] = "raco"
    variant: Literal["default"] = "default"
    steps: Steps = 17
    sample_rate: SampleRate = 1.0
    learning_rate: Setting = 5.5
    momentum: Fraction = 0.4
    average: Fraction = 0.3
    temperature: Setting = 1.7
    clip: Setting | None = None
    rates: ClassVar[Rates] = {
        **DescentSettings.rates,
        "adam": {"learning_rate": 0.3, "momentum": 0.5},
    }
    whitens: ClassVar[bool] = True
    """Whether the survey has the features' moments, and the steps their slopes."""

    @classmethod
    def read(cls, given: Mapping[str, Any], schema: Schema, model: ModelChoice) -> StrategySettings:
        if cls is FewRoundSettings and model.kind == "mlp":
            kind = ArrayPerceptronSettings if schema.input else PerceptronSettings
            # Epochs of whole batches would be too few steps, so they are of the usual samples.
            is_in_epochs = "epochs" in given and "batch_size" not in given
            sampled = {"sample_rate": NetworkSettings().sample_rate} if is_in_epochs else {}
            return kind.read(sampled | dict(given), schema, model)
        if cls is FewRoundSettings and (share := _fine_tuned_share(model.module)) is not None:
            is_adapter = share <= _ADAPTERS_SHARE
            return (AdapterSettings if is_adapter else FineTuningSettings).read(
                given, schema, model
            )
        if cls is FewRoundSettings and not model.family.has_coefficients:
            return NetworkSettings.read(given, schema, model)
        if cls is FewRoundSettings and schema.width > MAX_MOMENTS_WIDTH:
            return WideSettings.read(given, schema, model)
        return super().read(given, schema, model)

    @property
    def algorithm(self) -> type[Algorithm]:
        from flower_raco.strategies.raco.few_rounds import FewRoundRaCO

        return FewRoundRaCO

    @property
    def is_paced(self) -> bool:
        """Whether the steps' lengths follow from the survey and the noise. Adam finds its own."""
        return self.whitens and self.optimizer == "sgd"

    @property
    def sets_label_apart(self) -> bool:
        return True

    def stages(self, budget: float, constrained: bool) -> list[Stage]:
        """Divide the budget by `SHARES`, or without constraints by `FREE_SHARES`."""
        shares = dict(SHARES if constrained else FREE_SHARES)
        if not self.whitens:
            shares |= {"moments": 0.0, "slopes": 0.0, "means": _MEANS_WITHOUT_WHITENING}
        survey = {statistic: shares.pop(statistic) for statistic in ("sizes", "means", "moments")}
        return self.surveyed_steps(budget, survey, **shares)


class WideSettings(FewRoundSettings):
    """The default settings where the moments would be too many to send, and mostly noise."""

    steps: Steps = 77
    optimizer: OptimizerName = "adam"
    learning_rate: Setting = 0.1
    momentum: Fraction = 0.5
    rates: ClassVar[Rates] = DescentSettings.rates
    whitens: ClassVar[bool] = False


class NetworkSettings(WideSettings):
    """The default settings for a network that may be deep, and so takes many short steps."""

    steps: Steps = 224
    sample_rate: SampleRate = 0.25
    learning_rate: Setting = 0.02
    momentum: Fraction = 0.9


class AdapterSettings(NetworkSettings):
    """The default settings for adapters or a head on a pretrained model, whose passes are dear."""

    steps: Steps = 77
    sample_rate: SampleRate = 0.125
    clip: Setting | None = 1.0


class FineTuningSettings(AdapterSettings):
    """The default settings where most of a pretrained model is trained, and must move gently."""

    learning_rate: Setting = 0.002


class PerceptronSettings(NetworkSettings):
    """The default settings for the built-in MLP on a table. It is shallow, and takes long steps."""

    steps: Steps = 77
    sample_rate: SampleRate = 1.0
    learning_rate: Setting = 0.03
    momentum: Fraction = 0.5


class ArrayPerceptronSettings(PerceptronSettings):
    """The default settings for the built-in MLP on arrays, from which it has more to learn."""

    learning_rate: Setting = 0.06
    schedule: Schedule = "cosine"
    average: Fraction = 0.15


def _fine_tuned_share(module: Any) -> float | None:
    """For a model of transformers, peft or timm, the share of its parameters that is trained.

    Any other has None, as has a function that makes one, since that is not called here.
    """
    layers = module.modules() if hasattr(module, "_modules") else ()
    if not any(hasattr(m, "save_pretrained") or hasattr(m, "pretrained_cfg") for m in layers):
        return None
    sizes = [(each.numel(), each.requires_grad) for each in module.parameters()]
    return float(sum(size * is_trained for size, is_trained in sizes) / sum(n for n, _ in sizes))
