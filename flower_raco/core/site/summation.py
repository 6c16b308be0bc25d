"""What a site asks of the place where its records are kept.

Which of a site's people a release sums over: those who are set aside, or the rest.

Each person has a coin of their own, so the number set aside is never fixed, and one more person
changes nobody's chances. The coins follow people's places in the table, and one more person moves
all later places. So the guarantee needs the coins to be secret, and the same in every round.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_raco.core.base.arrays import Ints, Placed, on_host
from flower_raco.core.base.errors import UserError
from flower_raco.core.models.model import Model
from flower_raco.core.privacy import noise
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.records.records import Records
from flower_raco.core.site.protocol import Round
from flower_raco.core.spec.strata import Strata
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.micro_batch import MicroBatch, PlacedRecords

Kind = Literal["training", "held_out"]


class Store(Protocol):
    """Where a site's encoded records are kept for the length of a training."""

    def prepare(self, training: str, plan: Plan) -> None: ...

    def holds(self, training: str, plan: Plan) -> bool: ...

    def records(self, training: str, plan: Plan, kind: Kind) -> Records: ...

    def split_digest(self, training: str, plan: Plan) -> bytes:
        """What tells this store's coins for the training from any others. It reads no record."""

    def discard(self, training: str) -> None: ...


def split_of(records: Records, plan: Plan, release: Release, training: str) -> Records:
    """Select the people whom a release may touch, each with all their rows.

    Args:
        records: The whole table that the release is on, with the secret that it was stored with.
        plan: The plan, which gives the chance of being set aside.
        release: The release, which says which side it is on.
        training: The run's id. Each run on one snapshot gets coins of its own.
    """
    if plan.set_aside is None or release.records != "training":
        return records
    if not records.secret:
        raise ValueError("the records have no secret from which to set people aside")
    derive = HKDF(SHA256(), 32, salt=None, info=b"flower-raco set aside 1" + training.encode())
    is_aside = Randomness(derive.derive(records.secret)).bernoulli(
        records.headcount, plan.set_aside
    )
    return records.of_people(is_aside == release.set_aside)


class Summation:
    """A site's records, for the length of one training."""

    def __init__(
        self, records: Records, model: Model, plan: Plan, strata: Strata, site: str
    ) -> None:
        self.model, self.plan = model, plan
        self._people, self._headcount = records.people, records.headcount
        with np.errstate(all="ignore"):
            self.held = PlacedRecords(records, model, strata, site)
        self._stand_in = PlacedRecords(records.stand_in(), model, strata, site)

    def exact_sums(
        self, release: Release, broadcast: Broadcast, randomness: Randomness
    ) -> list[Ints]:
        """Each part's exact sum over one Poisson sample of people, before any basis is applied.

        The sample is drawn afresh in each call. An empty one is computed on a made-up row, whose
        sums are dropped, so that an error cannot tell that it was empty.
        """
        seed = 0 if self.plan.family.is_exact else int(randomness.words(1)[0])
        is_set = self.model.set_to(broadcast.parameters, seed, broadcast.basis)
        # A warning about one record's numbers would say that the record is there.
        with np.errstate(all="ignore"), is_set:
            micro_batches = list(self._sample(release, randomness))
            if not micro_batches:  # So that a round which must fail does so with no records too.
                return [0 * each for each in _sums(self._stand_in, [slice(1)], release, broadcast)]
            return _sums(self.held, micro_batches, release, broadcast)

    def sums(self, release: Release, broadcast: Broadcast, randomness: Randomness) -> Ints:
        """The release's finished sums, as one vector of `exact.UNIT`s."""
        parts = zip(
            release.statistics, self.exact_sums(release, broadcast, randomness), strict=True
        )
        return np.concatenate([part.finished(total, self.model).ravel() for part, total in parts])

    def noisy_sums(
        self, release: Release, broadcast: Broadcast, share: float, randomness: Randomness
    ) -> Ints:
        """The release's sums with `share` of the planned noise added, in whole ticks."""
        sums = self.sums(release, broadcast, randomness)
        return noise.add_noise(sums, self.plan, release, share, randomness)

    def _sample(self, release: Release, randomness: Randomness) -> Iterator[Placed]:
        """Draw the release's sample, and give its rows a micro-batch at a time.

        Each person is taken whole and independently, at the sample rate. Under a mechanism that
        hides only one row, each person gives one row at random instead.
        """
        if release.noise.hides_one_row and self.plan.data.person:
            order = np.argsort(self._people, kind="stable")
            people, first, count = np.unique(self._people[order], True, return_counts=True)
            chosen = order[
                first + (count * randomness.uniform(self._headcount)[people]).astype(int)
            ]
        elif release.sample_rate < 1:
            sampled = randomness.bernoulli(self._headcount, release.sample_rate)
            chosen = np.flatnonzero(sampled[self._people])
        elif not self.plan.family.is_exact:
            chosen = np.arange(len(self._people))
        else:
            return self.model.micro_batches(len(self._people))
        if not self.plan.family.is_exact:
            # In the file's order, one more row would shift all later ones. In a secret order it
            # displaces just one, which limits the harm of a kernel that rounds by a row's place.
            own = Randomness(randomness.words(4).tobytes())
            chosen = chosen[np.argsort(own.words(len(chosen)))]
        rows = self.model.place(chosen)
        return (rows[some] for some in self.model.micro_batches(len(rows)))


def _sums(
    held: PlacedRecords, micro_batches: Iterable[Placed], release: Release, broadcast: Broadcast
) -> list[Ints]:
    """What some micro-batches add to each of the release's parts."""
    statistics, is_noised = release.statistics, release.noise_multiplier > 0
    trains = any(statistic.needs_gradients for statistic in statistics)
    totals: list[Placed | None] = [None] * len(statistics)
    for chosen in micro_batches:
        rows = MicroBatch(held, chosen, broadcast, trains=trains, is_noised=is_noised)
        totals = [
            each.added_to(total, rows) for each, total in zip(statistics, totals, strict=True)
        ]
    return [on_host(total) for total in totals]


class SummationKey(NamedTuple):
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
    _summations: dict[SummationKey, Summation] = field(default_factory=dict, init=False)

    def noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """One round's sums with this site's share of the noise, in whole ticks.

        The share follows from the sites that are present, whose masks the reply will bear. Without
        a seed, the sample and the noise come from a stream that is keyed anew for the round.
        """
        release, key = plan.release_in(asked.number), SummationKey.of(plan, asked)
        if any(each.training != asked.training for each in self._summations):
            self.forget()
        if key not in self._summations:
            strata = plan.strata_of(asked.names)
            model = matching_model(self.own_model, plan)
            table = self.store.records(asked.training, plan, release.records)
            # A seeded run must come out alike under any id.
            records = split_of(table, plan, release, asked.training if self.seed is None else "")
            self._summations[key] = Summation(records, model, plan, strata, self.site)
        share = plan.share_among(len(asked.present))
        randomness = Randomness.for_use(self.seed, "site", self.site, asked.number)
        return self._summations[key].noisy_sums(release, broadcast, share, randomness)

    def forget(self) -> None:
        self._summations.clear()


def matching_model(own_model: Callable[[Plan], Model], plan: Plan) -> Model:
    """Build the site's own model, and refuse the plan unless its blueprint is the same."""
    try:
        model = own_model(plan)
        model.prepare()
    except UserError as error:
        raise Refusal(Code.MODEL, str(error)) from None
    if model.signature != plan.network:
        raise Refusal(
            Code.MODEL,
            "the site's model is not the job's: it must name the same one, with the same layers "
            "frozen at the same values",
        )
    return model
