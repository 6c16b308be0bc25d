"""From the sites' replies to a release's noisy total."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from flower_raco.analysis import Analysis, Stateful, saved
from flower_raco.coordinator.checkpoint import RunManifest, write_checkpoint
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.coordinator.waiting import SiteError
from flower_raco.core.base import exact
from flower_raco.core.base.arrays import Arrays, Floats, Ints, Mask
from flower_raco.core.privacy import noise
from flower_raco.core.privacy.noise import MOST_WIDENING, Sums
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.site.protocol import Envelope, Round
from flower_raco.report.build import RunSummary


def noisy_total(
    replies: Mapping[str, bytes], plan: Plan, release: Release, randomness: Randomness
) -> Floats:
    """Add up the sites' replies, which cancels any masks.

    Under `trusted` the sites add no noise, so all of it is added here, and only the noisy total is
    returned.
    """
    total = np.zeros(plan.length(release), np.int64)
    for site, body in replies.items():
        total += _words(site, body, len(total))
    values = values_of(total, plan, release, plan.share_among(len(replies)))
    if np.abs(values).max() > largest_total(plan, release, len(replies)):
        raise SiteError(f"the replies to a {release.name} do not add up to a possible total")
    if not plan.server_share:
        return values
    noised = noise.add_noise(total, plan, release, plan.server_share, randomness)
    return values_of(noised, plan, release, plan.server_share)


def _words(site: str, body: bytes, count: int) -> Ints:
    if len(body) != 8 * count:
        raise SiteError(f"site {site!r} sent a reply that does not fit the plan")
    return np.frombuffer(body, "<i8")


class Rounds(Stateful):
    """Forms each round's request from the analysis, and hands the analysis each total."""

    schedule: RoundSchedule = saved("rota")
    analysis: Analysis = saved("analysis")
    exchanges: int = saved("exchanges", 1)
    seeded: bool = saved("seeded")
    held_back: float = saved("held_back", 0.0)
    """The most seconds that a site may hold a reply back.

    It is saved because a site that is holding one cannot be asked for its deadline.
    """
    on_supernode: Mask = saved("on_supernode")
    """For each site, whether it has run on a stock SuperNode."""
    _pending: Arrays = saved("request")
    """The next request's bytes, since a site repeats its reply only for the very same request."""

    def __init__(self, manifest: RunManifest, schedule: RoundSchedule, analysis: Analysis) -> None:
        self.manifest, self.schedule, self.analysis, self._pending = (
            manifest,
            schedule,
            analysis,
            {},
        )
        self.seeded = any(entry.seeded for entry in manifest.roster)
        self.on_supernode = np.zeros(len(manifest.roster), bool)

    def note_supernodes(self, sites: Collection[str]) -> None:
        """Remember for the report that these sites have enrolled from stock SuperNodes."""
        self.on_supernode |= [site in sites for site in self.schedule.sites]

    @property
    def run_summary(self) -> RunSummary:
        """What a report says of how the rounds went."""
        training, plan, schedule = self.manifest.training, self.manifest.plan, self.schedule
        supernodes = tuple(compress(schedule.sites, self.on_supernode))
        return RunSummary(
            training, plan, schedule.sites, self.exchanges, self.seeded, schedule.left, supernodes
        )

    def request(self) -> Envelope:
        """The request of the round at hand, which is the same however often it is asked for.

        A site answers an exact repeat from its ledger, so asking again costs no privacy.
        """
        if not self._pending:
            training, roster, left = (
                self.manifest.training,
                self.manifest.roster,
                self.schedule.left,
            )
            header = Round(
                training=training, number=self.schedule.number, roster=roster, left=(*left,)
            )
            body = self.analysis.broadcast(self.schedule.release)
            texts = {"header": header.to_bytes(), "body": body.to_bytes()}
            self._pending = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        return Envelope(self._pending["header"].tobytes(), self._pending["body"].tobytes())

    def advance(self, sums: Sums) -> None:
        """Take in the total of the round at hand."""
        release, number = self.schedule.release, self.schedule.number
        self.schedule.count_answer()
        self.exchanges, self._pending = self.exchanges + 1, {}
        self.analysis.update(release, sums, number)

    def give_up(self, sites: Sequence[str]) -> None:
        """Leave the round at hand unsummed, and go on without these sites."""
        self.analysis.lose(sites)
        self.schedule.give_up(sites)
        self.exchanges, self._pending = self.exchanges + 1, {}

    def save(self, path: Path) -> None:
        """Write a checkpoint that holds the next request, before any site is sent that.

        A resumed run then repeats the request byte for byte, which is why resuming is free.
        """
        if not self.schedule.is_over:
            self.request()
        write_checkpoint(path, self.manifest, self.state())


_FAR = 100
"""A number of deviations from its mean that no honest total's noise reaches."""


def values_of(ticks: Ints, plan: Plan, release: Release, share: float) -> Floats:
    """Convert the whole ticks from `add_noise`, or a total of them, to real values."""
    values = ticks.astype(np.float64)
    for span, _, granularity in release.noise.slots(plan, release, share):
        values[span] *= granularity
    return values


def largest_total(plan: Plan, release: Release, sites: int) -> float:
    """The most that a coordinate can be in a total of honest replies from `sites` sites.

    Masks that fail to cancel leave far more.
    """
    scale = max(plan.scale(release, part.statistic) for part in release.parts)
    sigma = max(plan.sigma(release, part.statistic, sites) for part in release.parts)
    mean = sites * release.noise.largest_mean(release, scale, plan.share_among(sites))
    return exact.MAX_PEOPLE + MOST_WIDENING * (mean + _FAR * sigma)
