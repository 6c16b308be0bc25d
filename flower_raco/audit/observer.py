"""Runs real sites through the protocol, and records what the coordinator and colluders can see."""

import math
import secrets
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from flower_raco.audit.canary import in_split_of
from flower_raco.coordinator.rounds import noisy_total, real_values
from flower_raco.core.base.arrays import Body, Floats, Ints
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Plan, Release, Stage
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.records.records import Records
from flower_raco.core.site.protocol import Enrolment, Envelope, Invitation, Round
from flower_raco.core.site.site import Site
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.simulation.sites import InMemoryStore, Simulator


class View(NamedTuple):
    """What the adversary learns in one round."""

    seen: Floats
    """The least noisy vector that the adversary can read that includes the audited site's sums."""
    known: Floats
    """The total of the other sites' vectors that the adversary can read, or zeros."""


class _Watched(Site):
    """A site that keeps its noisy sums from before masking, as a colluding site could."""

    noisy_sums: Ints

    @classmethod
    def like(cls, site: Site) -> "_Watched":
        return cls(**{f.name: getattr(site, f.name) for f in fields(site) if f.init})

    def _masked_reply(self, noisy_sums: Ints, *rest: Any) -> Body:
        self.noisy_sums = noisy_sums
        return super()._masked_reply(noisy_sums, *rest)


@dataclass
class Observer:
    """Plays the coordinator, and records what it can learn about the first of several sites.

    Only the first site, which is the audited one, has records.
    """

    plan: Plan
    """The plan under audit."""
    model: Model
    """The model that the sites use."""
    broadcast: Broadcast
    """The parameters and other values that the coordinator sends in every round."""
    dropouts: tuple[int, ...] = (0,)
    """How many sites the coordinator claims have dropped out. Each entry gets its own request."""
    runs: int = 0
    """The number of rounds that have been run so far."""

    @property
    def share(self) -> float:
        """The share of the noise's variance that one site adds, or else the trusted coordinator.

        The audit's test of the low bits assumes this share.
        """
        return self.plan.share_among(self.plan.sites - self.dropouts[0]) or self.plan.server_share

    def views(
        self, release: Release, records: Records, rounds: int, seed: int | None
    ) -> Iterator[View]:
        """Request the same noisy sums in several rounds, and yield what the adversary sees.

        Args:
            release: The release to make.
            records: The first site's records. If the plan holds people out at random, these people
                are all put in the split (training or evaluation) that the release sums over. The
                other sites have no records.
            rounds: The number of rounds.
            seed: The seed of the samples and the noise, or None to draw them as a real site does.

        Yields:
            What the adversary sees of each round.
        """
        at_once = 1 if release.wishart else rounds  # A plan can make a Wishart release only once.
        stages = [Stage(releases=(release,), count=at_once)]
        if self.plan.set_aside and not release.set_aside:
            # A plan has a split only if some release is held out. This one is never requested.
            stages.append(Stage(releases=(next(r for r, _ in self.plan.releases if r.set_aside),)))
        plan = self.plan.model_copy(update={"stages": tuple(stages), "epsilon": None})
        for start in range(0, rounds, at_once):
            own_seed = None if seed is None else seed + start
            yield from islice(self._run(plan, records, release, own_seed), at_once)

    def moved_by(self, records: Records, split: Release) -> list[Release]:
        """Return the releases on the training table whose noiseless sums the given people change.

        Args:
            records: The people's records.
            split: A release. The people are all put in the split (training or evaluation) that it
                sums over.
        """
        releases = [each for each, _ in self.plan.releases if each.records == "training"]

        def without_noise(release: Release) -> Release:
            # A sampled release takes everyone, but still runs the code that draws a sample.
            rate = 1.0 if release.sample_rate == 1 else math.nextafter(1, 0)
            return release.model_copy(update={"noise_multiplier": 0.0, "sample_rate": rate})

        stages = tuple(Stage(releases=(without_noise(each),)) for each in releases)
        plan = self.plan.model_copy(update={"stages": stages, "epsilon": None})
        views = self._run(plan, records, split, seed=None)
        return [each for each, view in zip(releases, views, strict=True) if view.seen.any()]

    def _run(
        self, plan: Plan, records: Records, split: Release, seed: int | None
    ) -> Iterator[View]:
        """Enrol the sites in a plan, and yield what the adversary sees in each round."""
        simulator, training = Simulator(plan.data, None, seed, self.model), secrets.token_hex(16)
        stores = [
            InMemoryStore(records, records),
            *[InMemoryStore(records.without_rows())] * (plan.sites - 1),
        ]
        invitation = Invitation(training=training, plan=plan).to_bytes()
        with closing(simulator.ledger()) as ledger:
            sites = [
                _Watched.like(simulator.site(at, name, stores[at], ledger))
                for at, name in enumerate(plan.strata.sites)
            ]
            if plan.set_aside:
                own = sites[0].store.records(training, plan, "training")
                placed = in_split_of(split, plan, own, training if seed is None else "")
                sites[0] = replace(sites[0], store=InMemoryStore(placed, records))
            roster = tuple(
                Enrolment.from_bytes(s.enrol(Envelope(invitation)).header) for s in sites
            )
            for number in range(1, plan.rounds + 1):
                self.runs += 1
                asked = Round(training=training, number=number, roster=roster)
                views = [self._ask(plan, sites, asked, self.dropouts[0], seed)]
                for dropped in self.dropouts[1:]:
                    with suppress(Refusal):
                        views.append(self._ask(plan, sites, asked, dropped, seed))
                yield View(*np.mean(views, axis=0))

    def _ask(
        self, plan: Plan, sites: list[_Watched], asked: Round, dropped: int, seed: int | None
    ) -> View:
        """Request one round, and tell the sites that the last `dropped` of them dropped out."""
        present = sites[: len(sites) - dropped]
        left = tuple(site.name for site in sites[len(present) :])
        header = asked.model_copy(update={"left": left}).to_bytes()
        request = Envelope(header, self.broadcast.to_bytes())
        replies = {site.name: site.release(request).body for site in present}
        randomness = Randomness.for_use(seed, "server", asked.number)
        release = plan.release_in(asked.number)
        total = noisy_total(replies, plan, release, randomness)
        return _view(plan, release, present, replies, total)


def _view(
    plan: Plan, release: Release, sites: list[_Watched], replies: dict[str, Body], total: Floats
) -> View:
    """Return all that the adversary can learn of the first site under the plan's trust mode."""

    def values(noisy_sums: Ints) -> Floats:
        return real_values(noisy_sums, plan, release, plan.share_among(len(sites)))

    own, nothing = np.frombuffer(replies[sites[0].name], "<i8"), np.zeros_like(total)
    if plan.trust == "trusted":
        return View(total, nothing)
    if not plan.is_masked:
        return View(values(own), total - values(own))
    colluders = sum((values(site.noisy_sums) for site in sites[1 : 1 + plan.colluders]), nothing)
    # If the site sent no masks, its reply can be read alone, with only a share of the noise.
    is_unmasked = np.array_equal(own, sites[0].noisy_sums)
    return View(values(own) if is_unmasked else total - colluders, colluders)
