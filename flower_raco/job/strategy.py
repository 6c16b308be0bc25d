"""What the settings of every strategy have in common."""

from typing import Any

from flower_raco.data.schema import Schema
from flower_raco.privacy.accounting import Multiplier
from flower_raco.privacy.plan import Part, Release, Statistic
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
    shares: dict[Statistic, float],
    multiplier: Multiplier,
    count: int = 1,
    sample_rate: float = 1.0,
    **more: Any,
) -> Release:
    """A release whose parts take these shares of the whole budget over `count` rounds."""
    shares = {statistic: share for statistic, share in shares.items() if share}
    total = sum(shares.values())
    return Release(
        name=name,
        parts=tuple(Part(statistic=part, share=share / total) for part, share in shares.items()),
        noise_multiplier=multiplier(total, count, sample_rate),
        sample_rate=sample_rate,
        **more,
    )
