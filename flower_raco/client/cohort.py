"""From a site's records to a release: one sample, its exact sums, and the site's noise."""

from collections.abc import Iterable, Iterator

import numpy as np

from flower_raco.arrays import Ints, Placed, on_host
from flower_raco.constraints.strata import Strata
from flower_raco.data.records import Records
from flower_raco.models.model import Model
from flower_raco.privacy import noise
from flower_raco.privacy.plan import Plan, Release
from flower_raco.privacy.randomness import Randomness
from flower_raco.statistics.broadcast import Broadcast
from flower_raco.statistics.micro_batch import Held, MicroBatch


class Cohort:
    """A site's records, for the length of one training."""

    def __init__(
        self, records: Records, model: Model, plan: Plan, strata: Strata, site: str
    ) -> None:
        self.model, self.plan = model, plan
        self._people, self._headcount = records.people, records.headcount
        with np.errstate(all="ignore"):
            self.held = Held(records, model, strata, site)
        self._stand_in = Held(records.stand_in(), model, strata, site)

    def exact_sums(
        self, release: Release, broadcast: Broadcast, randomness: Randomness
    ) -> list[Ints]:
        """Each part's exact sum over one Poisson sample of people, before any basis is applied.

        The sample is drawn afresh in each call. An empty one is computed on a made-up row, whose
        sums are dropped, so that an error cannot tell that it was empty.
        """
        seed = int(randomness.words(1)[0]) if self.plan.network else 0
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
            sampled = randomness.chance(self._headcount, release.sample_rate)
            chosen = np.flatnonzero(sampled[self._people])
        elif self.plan.network:
            chosen = np.arange(len(self._people))
        else:
            return self.model.micro_batches(len(self._people))
        if self.plan.network:
            # In the file's order, one more row would shift all later ones. In a secret order it
            # displaces just one, which limits the harm of a kernel that rounds by a row's place.
            own = Randomness(randomness.words(4).tobytes())
            chosen = chosen[np.argsort(own.words(len(chosen)))]
        rows = self.model.place(chosen)
        return (rows[some] for some in self.model.micro_batches(len(rows)))


def _sums(
    held: Held, micro_batches: Iterable[Placed], release: Release, broadcast: Broadcast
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
