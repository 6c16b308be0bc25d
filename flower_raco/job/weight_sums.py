"""Adds to a plan the sums that a job with `data.weight` needs for its sampling errors."""

from flower_raco.budget import shares_of, with_shares
from flower_raco.core.privacy.plan import Release, Role, Stage
from flower_raco.core.spec.schema import Schema

_SPREAD = 0.2
"""The budget for the spread of the weights, relative to that for the counts that it describes.

It comes to about 1% to 3% of a training run's budget. Little is needed: the sums only scale the
sampling error, which is small beside the counts' own noise wherever their noise hides them.
"""


def with_weight_sums(stage: Stage, schema: Schema, trains: bool) -> Stage:
    """Return a stage whose evaluation or preliminary statistics also measure the weights' spread.

    Args:
        stage: A stage of a classifier's plan.
        schema: The job's schema. Without `weight`, the stage is returned as it is.
        trains: Whether the plan trains a model. Only training needs the spread before it starts.
    """

    def completed(release: Release) -> Release:
        shares = shares_of(release)
        if release.role is Role.EVALUATION:
            described = {"weight_spread": "histogram", "weight_spread_by_site": "histogram_by_site"}
        else:
            described = (
                {"weight_spread": "sizes"} if release.role is Role.PRELIMINARY and trains else {}
            )
        more = {name: _SPREAD * shares.get(counts, 0) for name, counts in described.items()}
        return with_shares(release, shares | more)

    if not schema.weight:
        return stage
    return stage.model_copy(update={"releases": tuple(map(completed, stage.releases))})
