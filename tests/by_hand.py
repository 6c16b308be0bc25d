"""A coordinator that a test steers message by message."""

import numpy as np

from flower_raco.coordinator.rounds import real_values
from flower_raco.core.site.protocol import (
    ENROL,
    RELEASE,
    Declined,
    Enrolment,
    Envelope,
    Invitation,
    Round,
)
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan
from flower_raco.transport.in_process import message_to

from helpers import DeployedGrid, quick_job

NAMES = ("a", "b", "c")


class Coordinator:
    """Sends messages one by one. An answer is an `Envelope`, or the code of a refusal."""

    def __init__(self, paths, trained=None, training="0" * 32, app=None):
        self.paths, self.training, self.grid = paths, training, DeployedGrid(paths, app=app)
        self.plan = make_plan(trained or quick_job(), len(paths))

    def send(self, site, kind, envelope):
        message = message_to(self.grid.get_node_ids()[site], kind, envelope, self.grid)
        reply = self.grid._deliver(message, self.grid._contexts[message.metadata.dst_node_id])
        if reply.has_error():
            return Declined.from_bytes(reply.error.reason.encode()).code
        return Envelope.from_content(reply.content)

    def invite(self, site=0, plan=None):
        invitation = Invitation(training=self.training, plan=plan or self.plan)
        return self.send(site, ENROL, Envelope(invitation.to_bytes()))

    def enrol(self, plans=None):
        replies = [self.invite(at, (plans or {}).get(at)) for at in range(len(self.paths))]
        self.roster = tuple(Enrolment.from_bytes(reply.header) for reply in replies)
        return self

    def request(self, number=1, roster=None, **broadcast):
        header = Round(training=self.training, number=number, roster=roster or self.roster)
        body = Broadcast(
            **{"parameters": np.zeros(self.plan.shape("gradient")), **broadcast}
        ).to_bytes()
        return Envelope(header.to_bytes(), body)

    def ask(self, site=0, number=1, **how):
        return self.send(site, RELEASE, self.request(number, **how))

    def values(self, reply):
        """Convert an unmasked reply to the plan's first release into floats."""
        steps, release = np.frombuffer(reply.body, "<i8"), self.plan.release_in(1)
        return real_values(steps, self.plan, release, self.plan.site_share)

    @staticmethod
    def deviation(plan, part):
        """Return the exact standard deviation of a lone site's noise in a first release's part."""
        release = plan.release_in(1)
        return plan.noise(release).widening_factor() * plan.scale(release, part.statistic)

    def adds_up(self, replies):
        """Return whether the masks on the replies cancel, and so leave a small total."""
        steps = np.sum([np.frombuffer(reply.body, "<i8") for reply in replies], axis=0)
        total = real_values(steps, self.plan, self.plan.release_in(1), self.plan.site_share)
        return np.abs(total).max() < 1e4
