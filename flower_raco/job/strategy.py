"""What the settings of every strategy have in common."""

from typing import Any

from flower_raco.data.schema import Schema
from flower_raco.privacy.mechanisms.composable import Composable
from flower_raco.privacy.mechanisms.registry import GAUSSIAN
from flower_raco.privacy.plan import Part, Release
from flower_raco.settings import Settings


class StrategySettings(Settings):
    name: str

    @property
    def given(self) -> dict[str, Any]:
        """The table without its defaults, which depend on the model and on one another."""
        table = self.model_dump(include={"name", "variant", *self.model_fields_set})
        return {
            key: value for key, value in table.items() if (key, value) != ("variant", "default")
        }

    def require_fit(self, schema: Schema) -> None:
        """Raise a ValueError for data that this strategy cannot train on."""


def release(
    name: str,
    shares: dict[str, float],
    budget: float,
    count: int = 1,
    sample_rate: float = 1.0,
    mechanism: Composable = GAUSSIAN,
    **more: Any,
) -> Release:
    """A release whose parts take these shares of the budget, a total mu^2, over `count` rounds."""
    shares = {statistic: share for statistic, share in shares.items() if share}
    total = sum(shares.values())
    return Release(
        name=name,
        parts=tuple(Part(statistic=part, share=share / total) for part, share in shares.items()),
        noise_multiplier=mechanism.calibrate(budget * total / count, sample_rate),
        mechanism=mechanism.name,
        sample_rate=sample_rate,
        **more,
    )
