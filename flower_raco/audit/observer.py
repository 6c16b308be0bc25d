"""Runs real sites by the protocol, and keeps what the server and its colluders get to see."""

import math
import secrets
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from flower_raco.audit.canary import in_split_of
from flower_raco.coordinator.rounds import noisy_total, values_of
from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.mechanisms import Composable
from flower_raco.core.privacy.plan import Plan, Release, Stage
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.records.records import Records
from flower_raco.core.site.protocol import Enrolment, Envelope, Invitation, Round
from flower_raco.core.site.site import Site
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.simulation.sites import InMemory, Simulator


class View(NamedTuple):
    """One round, as the adversary has it."""

    seen: Floats
    """The least noisy vector that holds the first site's sums."""
    known: Floats
    """The total of the other sites' vectors that the adversary has, or zeros."""


class _Watched(Site):
    """A site whose noisy sums can be read, as a colluder's can."""

    ticks: Ints

    @classmethod
    def like(cls, site: Site) -> "_Watched":
        return cls(**{f.name: getattr(site, f.name) for f in fields(site) if f.init})

    def _sealed(self, ticks: Ints, *rest: Any) -> bytes:
        self.ticks = ticks
        return super()._sealed(ticks, *rest)


@dataclass
class Observer:
    plan: Plan
    model: Model
    broadcast: Broadcast
    claims: tuple[int, ...] = (0,)
    """How many sites the coordinator says have left. It asks each round once for each claim."""
    runs: int = 0

    @property
    def share(self) -> float:
        """The share of the noise's variance in the vector whose low bits the adversary can read."""
        return self.plan.share_among(self.plan.sites - self.claims[0]) or self.plan.server_share

    def views(
        self, release: Release, records: Records, rounds: int, seed: int | None
    ) -> Iterator[View]:
        """Run so many rounds of one release. The first site has the records, and others none.

        Where the plan sets people aside, the records are all on the release's own side.
        """
        at_once = rounds if isinstance(release.noise, Composable) else 1
        stages = [Stage(releases=(release,), count=at_once)]
        if self.plan.set_aside and not release.set_aside:
            # Without a release on those set aside, which is never asked for, there are no sides.
            stages.append(Stage(releases=(next(r for r, _ in self.plan.releases if r.set_aside),)))
        plan = self.plan.model_copy(update={"stages": tuple(stages), "epsilon": None})
        for start in range(0, rounds, at_once):
            own_seed = None if seed is None else seed + start
            yield from islice(self._training(plan, records, release, own_seed), at_once)

    def moved_by(self, records: Records, side: Release) -> list[Release]:
        """The releases on the training table that some people move, in one run without noise.

        Args:
            records: The people.
            side: A release on whose side they all are.
        """
        releases = [each for each, _ in self.plan.releases if each.records == "training"]

        def bare(release: Release) -> Release:
            # A sampled release takes everyone, but still by way of a sample.
            rate = 1.0 if release.sample_rate == 1 else math.nextafter(1, 0)
            return release.model_copy(update={"noise_multiplier": 0.0, "sample_rate": rate})

        stages = tuple(Stage(releases=(bare(each),)) for each in releases)
        plan = self.plan.model_copy(update={"stages": stages, "epsilon": None})
        views = self._training(plan, records, side, seed=None)
        return [each for each, view in zip(releases, views, strict=True) if view.seen.any()]

    def _training(
        self, plan: Plan, records: Records, side: Release, seed: int | None
    ) -> Iterator[View]:
        simulator, training = Simulator(plan.data, None, seed, self.model), secrets.token_hex(16)
        stores = [InMemory(records, records), *[InMemory(records.nobody())] * (plan.sites - 1)]
        invitation = Invitation(training=training, plan=plan).to_bytes()
        with closing(simulator.ledger()) as ledger:
            sites = [
                _Watched.like(simulator.site(at, name, stores[at], ledger))
                for at, name in enumerate(plan.strata.sites)
            ]
            if plan.set_aside:
                own = sites[0].store.records(training, plan, "training")
                placed = in_split_of(side, plan, own, training if seed is None else "")
                sites[0] = replace(sites[0], store=InMemory(placed, records))
            roster = tuple(
                Enrolment.from_bytes(s.enrol(Envelope(invitation)).header) for s in sites
            )
            for number in range(1, plan.rounds + 1):
                self.runs += 1
                asked = Round(training=training, number=number, roster=roster)
                views = [self._ask(plan, sites, asked, self.claims[0], seed)]
                for gone in self.claims[1:]:
                    with suppress(Refusal):
                        views.append(self._ask(plan, sites, asked, gone, seed))
                yield View(*np.mean(views, axis=0))

    def _ask(
        self, plan: Plan, sites: list[_Watched], asked: Round, gone: int, seed: int | None
    ) -> View:
        """Ask for one round, and tell the sites that the last `gone` of them have left."""
        present = sites[: len(sites) - gone]
        left = tuple(site.name for site in sites[len(present) :])
        header = asked.model_copy(update={"left": left}).to_bytes()
        request = Envelope(header, self.broadcast.to_bytes())
        replies = {site.name: site.release(request).body for site in present}
        randomness = Randomness.for_use(seed, "server", asked.number)
        release = plan.release_in(asked.number)
        return _view(
            plan, release, present, replies, noisy_total(replies, plan, release, randomness)
        )


def _view(
    plan: Plan, release: Release, sites: list[_Watched], replies: dict[str, bytes], total: Floats
) -> View:
    def values(ticks: Ints) -> Floats:
        return values_of(ticks, plan, release, plan.share_among(len(sites)))

    own, nothing = np.frombuffer(replies[sites[0].name], "<i8"), np.zeros_like(total)
    if plan.trust == "trusted":
        return View(total, nothing)
    if not plan.is_masked:
        return View(values(own), total - values(own))
    colluders = sum((values(site.ticks) for site in sites[1 : 1 + plan.colluders]), nothing)
    # Without its masks, the site's reply would stand alone with only a share of the noise.
    is_bare = np.array_equal(own, sites[0].ticks)
    return View(values(own) if is_bare else total - colluders, colluders)
