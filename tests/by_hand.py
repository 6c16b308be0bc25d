"""A coordinator that a test steers message by message."""

import numpy as np

from flower_raco.job.planning import make_plan
from flower_raco.privacy import masks
from flower_raco.protocol import (
    ENROL,
    RELEASE,
    Declined,
    Enrolment,
    Envelope,
    Invitation,
    Query,
    Round,
)
from flower_raco.server.sites import message_to

from helpers import DeployedGrid, quick_job

NAMES = ("a", "b", "c")


class Coordinator:
    """Speaks the protocol by hand. An answer is an `Envelope`, or the code of a refusal."""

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

    def request(self, number=1, roster=None, **query):
        header = Round(training=self.training, number=number, roster=roster or self.roster)
        body = Query(np.zeros(self.plan.shape("gradient")), **query).to_bytes()
        return Envelope(header.to_bytes(), body)

    def ask(self, site=0, number=1, **how):
        return self.send(site, RELEASE, self.request(number, **how))

    def adds_up(self, replies):
        words, release = [np.frombuffer(r.body, "<u8") for r in replies], self.plan.release_in(1)
        total = masks.from_fixed_point(np.sum(words, axis=0), self.plan, release)
        return np.abs(total).max() < 1e4
