"""All of a round's work on the records: loading them once, summing, and adding the noise."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from flower_raco.arrays import Ints
from flower_raco.client.cohort import Cohort
from flower_raco.client.sides import side_of
from flower_raco.client.store import Kind, Store
from flower_raco.errors import UserError
from flower_raco.models.model import Model
from flower_raco.privacy.plan import Plan
from flower_raco.privacy.randomness import Randomness
from flower_raco.privacy.refusal import Code, Refusal
from flower_raco.protocol import Round
from flower_raco.statistics.broadcast import Broadcast


class CohortKey(NamedTuple):
    """Which records a round needs in memory. The first round that needs them loads them."""

    training: str
    table: Kind
    set_aside: bool

    @classmethod
    def of(cls, plan: Plan, asked: Round) -> Self:
        """The key of the records that this round of the plan sums over."""
        release = plan.release_in(asked.number)
        return cls(asked.training, release.records, release.set_aside)


@dataclass
class Calculator:
    """Computes a site's noisy sums. It holds only the latest training's records in memory."""

    site: str
    store: Store
    own_model: Callable[[Plan], Model]
    seed: int | None = None
    _cohorts: dict[CohortKey, Cohort] = field(default_factory=dict, init=False)

    def noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """One round's sums with this site's share of the noise, in whole ticks.

        The share follows from the sites that are present, whose masks the reply will bear. Without
        a seed, the sample and the noise come from a stream that is keyed anew for the round.
        """
        release, key = plan.release_in(asked.number), CohortKey.of(plan, asked)
        if any(each.training != asked.training for each in self._cohorts):
            self.forget()
        if key not in self._cohorts:
            strata = plan.strata_of(asked.names)
            model = matching_model(self.own_model, plan)
            table = self.store.records(asked.training, plan, release.records)
            # A seeded run must come out alike under any id.
            records = side_of(table, plan, release, asked.training if self.seed is None else "")
            self._cohorts[key] = Cohort(records, model, plan, strata, self.site)
        share = plan.share_among(len(asked.present))
        randomness = Randomness.for_use(self.seed, "site", self.site, asked.number)
        return self._cohorts[key].noisy_sums(release, broadcast, share, randomness)

    def forget(self) -> None:
        self._cohorts.clear()


def matching_model(own_model: Callable[[Plan], Model], plan: Plan) -> Model:
    """Build the site's own model, and refuse the plan unless its blueprint is the same."""
    try:
        model = own_model(plan)
        model.prepare()
    except UserError as error:
        raise Refusal(Code.MODEL, str(error)) from None
    if model.blueprint != plan.network:
        raise Refusal(
            Code.MODEL,
            "the site's model is not the job's: it must name the same one, with the same layers "
            "frozen at the same values",
        )
    return model
