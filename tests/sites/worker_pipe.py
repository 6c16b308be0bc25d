"""A stand-in for a worker's pipe. Like a real worker, this module imports only the core."""

import sys
from pathlib import Path

import numpy as np

from flower_raco.core.site import worker
from flower_raco.core.site.approvals import Approvals
from flower_raco.core.site.protocol import Enrolment, Round
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.statistics.broadcast import Broadcast


class Pipe:
    """Stands in for the serving process. It asks for each of a plan's rounds, and then hangs up."""

    def __init__(self, path, on_send=lambda: None):
        self.file, self.sent, self.on_send = SiteFile.load(path), [], on_send
        (self.approval,) = Approvals(self.file.serve.approvals).all()
        self.approval.begin(training := "0" * 32)
        self.plan = plan = self.approval.grant.plan
        roster = (
            Enrolment(site="a", key=self.file.open_key().public, nonce="0" * 32, seeded=False),
        )
        broadcast = Broadcast(np.zeros(plan.dimensions.parameters))
        self.requests = [
            (plan, Round(training=training, number=number, roster=roster), broadcast)
            for number in range(1, plan.rounds + 1)
        ]

    def work(self):
        worker.run_worker(self, self.file, self.approval.grant)

    def recv(self):
        if not self.requests:
            raise EOFError
        return self.requests.pop(0)

    def send(self, reply):
        self.sent.append(reply)
        self.on_send()

    def close(self):
        pass


def print_late_imports(path):
    """Print how many rounds a worker answers, and what it imports once it is ready."""
    modules = []
    pipe = Pipe(Path(path), on_send=lambda: modules.append(set(sys.modules)))
    pipe.work()
    print(len(pipe.sent) - 1, *sorted(modules[-1] - modules[0]))
