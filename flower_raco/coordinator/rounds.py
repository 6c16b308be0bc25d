"""From the sites' replies to a release's noisy total."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from flower_raco.analysis import Analysis, Stateful, saved
from flower_raco.coordinator.checkpoint import RunManifest, write_checkpoint
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.coordinator.waiting import SiteError
from flower_raco.core.base.arrays import Arrays, Floats, Ints, Mask
from flower_raco.core.privacy import noise
from flower_raco.core.privacy.noise import Sums
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.transport.protocol import Envelope, Round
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
    values = noise.values_of(total, plan, release, plan.share_among(len(replies)))
    if np.abs(values).max() > noise.largest_total(plan, release, len(replies)):
        raise SiteError(f"the replies to a {release.name} do not add up to a possible total")
    if not plan.server_share:
        return values
    noised = noise.add_noise(total, plan, release, plan.server_share, randomness)
    return noise.values_of(noised, plan, release, plan.server_share)


def _words(site: str, body: bytes, count: int) -> Ints:
    if len(body) != 8 * count:
        raise SiteError(f"site {site!r} sent a reply that does not fit the plan")
    return np.frombuffer(body, "<i8")


class Rounds(Stateful):
    """Forms each round's request from the analysis, and hands the analysis each total."""

    rota: RoundSchedule = saved("rota")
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

    def __init__(self, charter: RunManifest, rota: RoundSchedule, analysis: Analysis) -> None:
        self.charter, self.rota, self.analysis, self._pending = charter, rota, analysis, {}
        self.seeded = any(entry.seeded for entry in charter.roster)
        self.on_supernode = np.zeros(len(charter.roster), bool)

    def note_supernodes(self, sites: Collection[str]) -> None:
        """Remember for the report that these sites have enrolled from stock SuperNodes."""
        self.on_supernode |= [site in sites for site in self.rota.sites]

    @property
    def conduct(self) -> RunSummary:
        """What a report says of how the rounds went."""
        training, plan, rota = self.charter.training, self.charter.plan, self.rota
        supernodes = tuple(compress(rota.sites, self.on_supernode))
        return RunSummary(
            training, plan, rota.sites, self.exchanges, self.seeded, rota.left, supernodes
        )

    def request(self) -> Envelope:
        """The request of the round at hand, which is the same however often it is asked for.

        A site answers an exact repeat from its ledger, so asking again costs no privacy.
        """
        if not self._pending:
            training, roster, left = self.charter.training, self.charter.roster, self.rota.left
            header = Round(training=training, number=self.rota.number, roster=roster, left=(*left,))
            body = self.analysis.broadcast(self.rota.release)
            texts = {"header": header.to_bytes(), "body": body.to_bytes()}
            self._pending = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        return Envelope(self._pending["header"].tobytes(), self._pending["body"].tobytes())

    def advance(self, sums: Sums) -> None:
        """Take in the total of the round at hand."""
        release, number = self.rota.release, self.rota.number
        self.rota.count_answer()
        self.exchanges, self._pending = self.exchanges + 1, {}
        self.analysis.update(release, sums, number)

    def give_up(self, sites: Sequence[str]) -> None:
        """Leave the round at hand unsummed, and go on without these sites."""
        self.analysis.lose(sites)
        self.rota.give_up(sites)
        self.exchanges, self._pending = self.exchanges + 1, {}

    def save(self, path: Path) -> None:
        """Write a checkpoint that holds the next request, before any site is sent that.

        A resumed run then repeats the request byte for byte, which is why resuming is free.
        """
        if not self.rota.is_over:
            self.request()
        write_checkpoint(path, self.charter, self.state())
