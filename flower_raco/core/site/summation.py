"""Computing a round's noisy sums from a site's records.

The threat is a sum that one person can move by more than its sensitivity, or a sample that the
coordinator can predict. So each person is sampled with all their rows, secretly and independently
of all others. No warning or error may show who is in a sample, or whether the sample is empty.

A round goes through this module from top to bottom. A `Store` supplies the records, `split_of`
selects the people whom the release may use, and a `Summation` samples them, adds up their terms and
adds the noise. A `Calculator` runs those steps for a site, and caches the records between rounds.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flower_raco.core.base.arrays import DeviceArray, Ints, namespace, total_on_host
from flower_raco.core.base.blocks import joined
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

TableKind = Literal["training", "held_out"]
"""Which of a site's two tables is meant: its training table, or its separate test table."""


class Store(Protocol):
    """Where a site keeps its encoded records, unchanged, for the length of a run."""

    def prepare(self, training: str, plan: Plan) -> None:
        """Make sure that a new run has its records, or raise a `Refusal`.

        Args:
            training: The run's id.
            plan: The run's plan, which says how to encode the records.
        """

    def holds(self, training: str, plan: Plan) -> bool:
        """Return whether a run's records are still stored, without reading them.

        Args:
            training: The run's id.
            plan: The run's plan.
        """

    def records(self, training: str, plan: Plan, kind: TableKind) -> Records:
        """Return the encoded records of one table. The ledger must first mark the round spent.

        Args:
            training: The run's id.
            plan: The run's plan.
            kind: Which of the site's tables to load.
        """

    def split_digest(self, training: str, plan: Plan) -> bytes:
        """Return bytes that change if the run's random training/evaluation split changes.

        No record is read.

        Args:
            training: The run's id.
            plan: The run's plan.
        """

    def discard(self, training: str) -> None:
        """Delete whatever is stored only for a run that has ended or expired.

        Args:
            training: The run's id.
        """


def split_of(records: Records, plan: Plan, release: Release, training: str) -> Records:
    """Select the people that a release sums over: those held out for evaluation, or the rest.

    Each person is held out independently at random. So the size of the split is never fixed, and
    adding one person changes nobody else's probability. The draws are assigned by position in the
    table, though, and adding a person shifts all later positions. The privacy guarantee therefore
    needs the draws to be secret, and the same in every round.

    Args:
        records: The whole table, with the stored secret from which the split is drawn.
        plan: The plan, whose `set_aside` is each person's probability of being held out.
        release: The set of noisy sums to compute. Its `set_aside` says whether it uses the people
            who are held out.
        training: The run's id. Each run on one snapshot gets a different split.

    Returns:
        All the rows of the selected people, or the whole table if the plan does not split it.

    Raises:
        ValueError: If the table must be split but has no secret.
    """
    if plan.set_aside is None or release.records != "training":
        return records
    if not records.secret:
        raise ValueError("the records have no secret from which to draw the evaluation split")
    derive = HKDF(SHA256(), 32, salt=None, info=b"flower-raco set aside 1" + training.encode())
    randomness = Randomness(derive.derive(records.secret))
    is_held_out = randomness.bernoulli(records.headcount, plan.set_aside)
    return records.of_people(is_held_out == release.set_aside)


class Summation:
    """Computes releases (sets of noisy sums) over records that it keeps on the model's device.

    Args:
        records: The records that the releases may use.
        model: The site's own model.
        plan: The run's plan.
        strata: The groups of records that the histograms count, with the sites' real names.
        site: This site's name.
    """

    def __init__(
        self, records: Records, model: Model, plan: Plan, strata: Strata, site: str
    ) -> None:
        self.model, self.plan = model, plan
        self._people, self._headcount = records.people, records.headcount
        with np.errstate(all="ignore"):
            self.held = PlacedRecords(records, model, strata, site)
        self._synthetic_row = PlacedRecords(records.synthetic_row(), model, strata, site)

    def exact_sums(
        self, release: Release, broadcast: Broadcast, randomness: Randomness
    ) -> list[Ints]:
        """Sum each statistic over a new Poisson sample of people. The result is not private.

        If the sample is empty, the sums are computed on a synthetic row and then zeroed. A round
        that must fail then fails either way, so an error cannot reveal that the sample was empty.

        Args:
            release: Which statistics to sum, and at what sample rate.
            broadcast: The round's public state, such as the model's parameters.
            randomness: The secret source of the sample.

        Returns:
            One fixed-point array for each of the release's statistics, to which
            `Statistic.finished` has not been applied yet.
        """
        seed = 0 if self.plan.family.is_exact else int(randomness.words(1)[0])
        with_parameters = self.model.using_parameters(broadcast.parameters, seed, broadcast.basis)
        # A warning about one record's numbers would reveal that the record is there.
        with np.errstate(all="ignore"), with_parameters:
            micro_batches = list(self.sample(release, randomness))
            if not micro_batches:
                unused = _add_up(self._synthetic_row, [slice(1)], release, broadcast)
                return [0 * total for total in unused]
            return _add_up(self.held, micro_batches, release, broadcast)

    def sums(self, release: Release, broadcast: Broadcast, randomness: Randomness) -> Ints:
        """Return a release's sums before noise, as one vector in fixed-point units (`exact.UNIT`).

        Args:
            release: Which statistics to sum, and at what sample rate.
            broadcast: The round's public state.
            randomness: The secret source of the sample.
        """
        totals = self.exact_sums(release, broadcast, randomness)
        parts = zip(release.statistics, totals, strict=True)
        return joined([part.finished(total, self.model).ravel() for part, total in parts])

    def noisy_sums(
        self, release: Release, broadcast: Broadcast, share: float, randomness: Randomness
    ) -> Ints:
        """Return a release's sums with noise, as integers in the units that the plan sets for them.

        Args:
            release: Which statistics to sum, at what sample rate, and with how much noise.
            broadcast: The round's public state.
            share: The fraction of the planned noise's variance that this site adds.
            randomness: The secret source of the sample and the noise.
        """
        is_on_gpu = namespace(self.held.weights) is not np
        with noise.noise_stream(self.plan, release, share, randomness, ahead=is_on_gpu) as stream:
            sums = self.sums(release, broadcast, randomness)
            return noise.add_noise(sums, self.plan, release, share, stream)

    def sample(self, release: Release, randomness: Randomness) -> Iterator[DeviceArray]:
        """Return the row indices of a newly drawn sample, one micro-batch at a time.

        Each person is taken independently at the sample rate, with all their rows. If the noise
        mechanism protects only one row per person, every person instead contributes one row, chosen
        at random.

        Args:
            release: The release, which gives the sample rate and the mechanism.
            randomness: The secret source of the sample.
        """
        if release.noise.hides_one_row and self.plan.data.person:
            order = np.argsort(self._people, kind="stable")
            people, first, count = np.unique(self._people[order], True, return_counts=True)
            offsets = (count * randomness.uniform(self._headcount)[people]).astype(int)
            chosen = order[first + offsets]
        elif release.sample_rate < 1:
            sampled = randomness.bernoulli(self._headcount, release.sample_rate)
            chosen = np.flatnonzero(sampled[self._people])
        elif not self.plan.family.is_exact:
            chosen = np.arange(len(self._people))
        else:
            return self.model.micro_batches(len(self._people))
        if not self.plan.family.is_exact:
            # A network's kernel might round differently at each position in a batch. In the file's
            # order, one more row would shift all later rows. In a secret order it displaces just
            # one, which limits the harm.
            chosen = chosen[np.argsort(randomness.branch().words(len(chosen)))]
        rows = self.model.place(chosen)
        return (rows[batch] for batch in self.model.micro_batches(len(rows)))


def _add_up(
    records: PlacedRecords,
    micro_batches: Iterable[DeviceArray],
    release: Release,
    broadcast: Broadcast,
) -> list[Ints]:
    """Sum each of the release's statistics over the micro-batches."""
    statistics, is_noised = release.statistics, release.noise_multiplier > 0
    trains = any(statistic.needs_gradients for statistic in statistics)
    totals: list[DeviceArray | None] = [None] * len(statistics)
    placed: dict[str, DeviceArray] = {}
    for chosen in micro_batches:
        rows = MicroBatch(
            records, chosen, broadcast, trains=trains, is_noised=is_noised, placed=placed
        )
        for index, statistic in enumerate(statistics):
            totals[index] = statistic.added_to(totals[index], rows)
    return [total_on_host(total) for total in totals]


class SummationKey(NamedTuple):
    """Identifies the records that a round sums over, so that they are loaded only once."""

    training: str
    """The run's id."""
    table: TableKind
    """The table that the records come from."""
    set_aside: bool
    """Whether the records are those held out at random from the training table, for evaluation."""

    @classmethod
    def of(cls, plan: Plan, asked: Round) -> Self:
        """Return the key of the records that a round sums over.

        Args:
            plan: The run's plan.
            asked: The round's header.
        """
        release = plan.release_in(asked.number)
        return cls(asked.training, release.records, release.set_aside)


@dataclass
class Calculator:
    """Computes a site's noisy sums. It keeps only the latest run's records in memory."""

    site: str
    """The site's name."""
    store: Store
    """Where the records are loaded from."""
    own_model: Callable[[Plan], Model]
    """Builds the model from the site's own settings."""
    seed: int | None = None
    """A seed for samples and noise, which makes them not private. Only simulated sites have one."""
    _summations: dict[SummationKey, Summation] = field(default_factory=dict, init=False)

    def noisy_sums(self, plan: Plan, asked: Round, broadcast: Broadcast) -> Ints:
        """Compute one round's sums, and add this site's share of the noise.

        The share depends on how many sites are present. Under `secure` trust, the reply will carry
        a mask shared with each other site, so it cannot be read without those sites' replies.
        Without a seed, the sample and the noise come from a random stream with a new key for each
        round.

        Args:
            plan: The run's plan.
            asked: The round's header.
            broadcast: The round's public state.

        Returns:
            The noisy sums before masking, as integers in the units that the plan sets for them.
        """
        release, key = plan.release_in(asked.number), SummationKey.of(plan, asked)
        if any(each.training != asked.training for each in self._summations):
            self.forget()
        if key not in self._summations:
            strata = plan.strata_of(asked.names)
            model = matching_model(self.own_model, plan)
            table = self.store.records(asked.training, plan, release.records)
            # A seeded run must give the same result whatever its id.
            records = split_of(table, plan, release, asked.training if self.seed is None else "")
            self._summations[key] = Summation(records, model, plan, strata, self.site)
        share = plan.share_among(len(asked.present))
        randomness = Randomness.for_use(self.seed, "site", self.site, asked.number)
        return self._summations[key].noisy_sums(release, broadcast, share, randomness)

    def forget(self) -> None:
        """Drop all records from memory."""
        self._summations.clear()


def matching_model(own_model: Callable[[Plan], Model], plan: Plan) -> Model:
    """Return the site's own model, once it is validated and known to match the plan.

    A plan holds only a description of the network (its signature), and no code. So a coordinator
    cannot choose what runs on the records.

    Args:
        own_model: Builds the model from the site's own settings.
        plan: The plan whose model must be the same.

    Raises:
        Refusal: If the model cannot be built, fails validation, or has another signature.
    """
    try:
        model = own_model(plan)
        model.prepare()
    except UserError as error:
        raise Refusal(Code.MODEL, str(error)) from None
    if model.signature != plan.network:
        advice = "name the same model, with the same layers frozen at the same values"
        raise Refusal(Code.MODEL, f"the site's model differs from the job's; {advice}")
    return model
