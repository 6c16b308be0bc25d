"""Adds up the sites' replies, and keeps the state of a run from one round to the next."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from flower_raco.analysis import Analysis, Stateful, Sums, saved
from flower_raco.coordinator.checkpoint import RunManifest, write_checkpoint
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.coordinator.waiting import SiteError
from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Arrays, Body, Floats, Ints, Mask
from flower_raco.core.base.blocks import in_blocks, is_within
from flower_raco.core.privacy import noise
from flower_raco.core.privacy.noise import MAX_WIDENING
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.site.protocol import Envelope, Round
from flower_raco.report.build import RunSummary

_MAX_DEVIATIONS = 100
"""The most standard deviations of noise that a sum of honest sites' replies is assumed to have."""


def noisy_total(
    replies: Mapping[str, Body], plan: Plan, release: Release, randomness: Randomness
) -> Floats:
    """Add up the sites' replies, which cancels any random masks of secure aggregation.

    Under the trust mode `trusted` the sites add no noise. All of it is then added here, and the
    exact total never leaves this function.

    Args:
        replies: Each site's reply, as the bytes of 64-bit integers.
        plan: The run's plan.
        release: The statistics that the sites were asked for, with their noise.
        randomness: The source of any noise that the coordinator adds.

    Returns:
        The noisy total, as one vector of real values.

    Raises:
        SiteError: If a reply has the wrong length, or the total is too large to be honest.
    """
    length = plan.length(release)
    for site, body in replies.items():
        if len(body) != 8 * length:
            raise SiteError(f"site {site!r} sent a reply whose length does not fit the plan")
    total = _wrapping_sum([np.frombuffer(body, "<i8") for body in replies.values()])
    values = real_values(total, plan, release, plan.share_among(len(replies)))
    largest = _largest_total(plan, release, len(replies))
    if not is_within(values, -largest, largest):
        raise SiteError(f"the replies to a {release.name} do not add up to a possible total")
    if not plan.server_share:
        return values
    noised = noise.add_noise(total, plan, release, plan.server_share, randomness)
    return real_values(noised, plan, release, plan.server_share)


def _wrapping_sum(vectors: Sequence[Ints]) -> Ints:
    """Return the sum of one or more vectors, modulo 2**64. A lone vector is not copied."""
    first, *others = vectors
    if not others:
        return first
    total = np.empty_like(first)

    def fill(block: slice) -> None:
        total[block] = first[block]
        for vector in others:
            total[block] += vector[block]

    in_blocks(fill, len(total))
    return total


def real_values(ticks: Ints, plan: Plan, release: Release, share: float) -> Floats:
    """Return the floats that the fixed-point integers of a reply, or a sum of replies, stand for.

    Args:
        ticks: The values as integer multiples of each statistic's granularity (step size), as
            `add_noise` returns them.
        plan: The run's plan.
        release: The statistics that the values are for, with their noise.
        share: The share of the noise that each party added, which sets the granularity.
    """
    values, parts = np.empty(len(ticks)), plan.noise(release).parts(share)

    def fill(block: slice) -> None:
        for span, _, granularity in parts:
            overlap = slice(max(span.start, block.start), min(span.stop, block.stop))
            np.multiply(ticks[overlap], granularity, out=values[overlap])

    in_blocks(fill, len(values))
    return values


def _largest_total(plan: Plan, release: Release, sites: int) -> float:
    """Return a bound on any entry in a total of honest replies from `sites` sites.

    If the random masks of secure aggregation fail to cancel, they leave far larger entries.
    """
    scale = max(plan.scale(release, part.statistic) for part in release.parts)
    sigma = max(plan.sigma(release, part.statistic, sites) for part in release.parts)
    mean = sites * scale**2 * plan.noise(release).wishart_columns(plan.share_among(sites))
    return exact.MAX_PEOPLE + MAX_WIDENING * (mean + _MAX_DEVIATIONS * sigma)


class Rounds(Stateful):
    """The coordinator's state between rounds. It builds each request, and hands on the result.

    Args:
        manifest: What is fixed for the whole run.
        schedule: The run's position in its plan.
        analysis: The training run or query. It says what the sites are sent in each round, and
            receives the noisy sum of their replies.
    """

    schedule: RoundSchedule = saved("rota")
    analysis: Analysis = saved("analysis")
    exchanges: int = saved("exchanges", 1)
    """How often the sites have been asked for something, counting enrolments and rounds."""
    seeded: bool = saved("seeded")
    """Whether a site or the coordinator has used a seed, which makes the run not private."""
    held_back: float = saved("held_back", 0.0)
    """The longest time, in seconds, for which a site may delay a reply to hide its computing time.

    It is kept in the checkpoint because, on resuming, a site that is still delaying a reply cannot
    be asked how long it may take.
    """
    on_supernode: Mask = saved("on_supernode")
    """For each site, whether it has run on Flower's standard client process, a SuperNode."""
    _pending: Arrays = saved("request")
    """The next request's bytes. A site repeats its reply only for an identical request."""

    def __init__(self, manifest: RunManifest, schedule: RoundSchedule, analysis: Analysis) -> None:
        self.manifest, self.schedule, self.analysis = manifest, schedule, analysis
        self._pending = {}
        self.seeded = any(entry.seeded for entry in manifest.roster)
        self.on_supernode = np.zeros(len(manifest.roster), bool)

    def note_supernodes(self, sites: Collection[str]) -> None:
        """Record, for the report, which sites run on Flower's standard client, a SuperNode.

        Args:
            sites: The names of those sites. Sites that were recorded earlier stay recorded.
        """
        self.on_supernode |= [site in sites for site in self.schedule.sites]

    @property
    def run_summary(self) -> RunSummary:
        """The facts about the rounds that go into a report."""
        training, plan, schedule = self.manifest.training, self.manifest.plan, self.schedule
        supernodes = tuple(compress(schedule.sites, self.on_supernode))
        return RunSummary(
            training, plan, schedule.sites, self.exchanges, self.seeded, schedule.left, supernodes
        )

    def request(self) -> Envelope:
        """Return the current round's request, which is identical on every call.

        A site answers an exact repeat with the reply that it has stored, so asking again costs no
        privacy.
        """
        if not self._pending:
            manifest, schedule = self.manifest, self.schedule
            header = Round(
                training=manifest.training,
                number=schedule.number,
                roster=manifest.roster,
                left=tuple(schedule.left),
            )
            body = self.analysis.broadcast(schedule.release)
            texts: dict[str, Body] = {"header": header.to_bytes(), "body": body.to_body()}
            self._pending = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        return Envelope(self._pending["header"].tobytes(), self._pending["body"].data)

    def advance(self, sums: Sums) -> None:
        """Finish the current round, and pass its result to the training run or query.

        Args:
            sums: The noisy sum of the sites' replies, by the name of each statistic.
        """
        release, number = self.schedule.release, self.schedule.number
        self.schedule.count_answer()
        self.exchanges += 1
        self._pending = {}
        self.analysis.update(release, sums, number)

    def give_up(self, sites: Sequence[str]) -> None:
        """Abandon the current round without summing it, and continue without some sites.

        Args:
            sites: The names of the sites to drop.
        """
        self.analysis.drop_sites(sites)
        self.schedule.give_up(sites)
        self.exchanges += 1
        self._pending = {}

    def save(self, path: Path) -> None:
        """Write a checkpoint that includes the next request. Call this before sending the request.

        A resumed run then repeats the request byte for byte, and the sites repeat their replies, so
        resuming costs no privacy.

        Args:
            path: The checkpoint's file.
        """
        if not self.schedule.is_over:
            self.request()
        write_checkpoint(path, self.manifest, self.state())
