"""Small synthetic tables and jobs, and a federation of deployed sites on the in-process grid.

The operator's tools are imported where they are used. They load Flower's web stack, which the GPU
tests do without.
"""

import operator
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
from flwr.app import Message

import flower_raco
from flower_raco import Job
from flower_raco.analysis import split_parts
from flower_raco.core.base import exact
from flower_raco.core.base.files import read_or_create_secret
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.rows import CompactRows
from flower_raco.core.site.deadlines import Deadlines
from flower_raco.core.site.protocol import Envelope
from flower_raco.core.site.serving import Service
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.summation import Summation
from flower_raco.core.site.worker import Worker, calculator_for
from flower_raco.transport.in_process import InProcessGrid

ROOT = Path(__file__).parent.parent
PARITY = {"kind": "demographic_parity", "by": "sex", "bound": 0.05}
COLUMNS = {
    "score": {"min": -4, "max": 4},
    "age": {"min": 18, "max": 80},
    "region": {"categories": ["north", "south", "west"]},
    "sex": {"categories": ["F", "M"]},
}
CLASSES = {2: ["no", "yes"], 3: ["low", "mid", "high"]}


def table(rows=2000, seed=0, classes=2):
    rng = np.random.default_rng(seed)
    sex = rng.choice(["F", "M"], rows, p=[0.4, 0.6])
    region = rng.choice(["north", "south", "west"], rows, p=[0.5, 0.3, 0.2])
    score = rng.normal(size=rows) + 0.6 * (sex == "M")
    age = rng.integers(18, 81, rows)
    merit = 2 * score + (age - 49) / 20 + 0.8 * (region == "west") + rng.logistic(size=rows)
    label = np.digitize(merit, [1.8] if classes == 2 else [-0.5, 2.2])
    columns = {"score": score.round(3), "age": age, "region": region, "sex": sex}
    return pd.DataFrame({**columns, "y": np.array(CLASSES[classes])[label]})


def job(*constraints, classes=2, data=None, strategy=None, federation=None, **privacy):
    tables = {
        "data": {"label": "y", "classes": CLASSES[classes], "columns": COLUMNS, **(data or {})},
        "privacy": {"epsilon": 1.0, "delta": 1e-5, **privacy},
        "constraints": constraints,
        "strategy": strategy or {},
        "federation": federation or {},
    }
    return Job.checked(tables, "the job")


def quick_job(*constraints, **settings):
    return job(*(constraints or [PARITY]), strategy={"steps": 4}, **settings)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def write_loans(path, seed):
    rows = table(8000, seed).rename(columns={"y": "default"})
    housing = np.where(rows["region"] == "north", "own", "rent")
    rows.assign(income=(100_000 - 25_000 * rows["score"]).round(), housing=housing).to_csv(path)


def dense_rows(matrix):
    """Store a matrix as `CompactRows` in which every feature is dense."""
    count, width = matrix.shape
    return CompactRows(
        width, matrix, np.arange(width), np.zeros((0, count), np.int32), np.zeros((0, count))
    )


def summation_of(records, plan, model=None):
    return Summation(records, model or Linear(plan.data), plan, plan.strata, "1")


def exact_sums(summation, release, broadcast, seed=0):
    """Return a release's parts before any noise, converted from fixed point to floats."""
    units = summation.sums(release, broadcast, Randomness.for_use(seed))
    return split_parts(units * exact.UNIT, summation.plan, release)


def make_sites(folder, tables, *, epsilon=3.0, rule="sum", person=None, held_out=None):
    """Set up a site for each table of a dict, pin each other's keys, and return the site files."""
    from flower_raco.tools.site_setup import create_site, peer_line, site_file_text

    paths = {name: folder / name / "site.toml" for name in tables}
    for name, path in paths.items():
        path.parent.mkdir(parents=True)
        tables[name].to_csv(path.with_name("data.csv"), index=False)
        test = "test.csv" if name in (held_out or {}) else None
        if test:
            held_out[name].to_csv(path.with_name(test), index=False)
        create_site(path, site_file_text(name, "data.csv", test, person, epsilon, 1e-4), rule)
        read_or_create_secret(path.with_name("serving.key"))
    lines = {name: peer_line(SiteFile.load(path)) for name, path in paths.items()}
    for name, path in paths.items():
        peers = "".join(f"{line}\n" for peer, line in lines.items() if peer != name)
        path.write_text(path.read_text() + peers)
    return paths


def stop_after(rounds):
    def progress(done, _):
        if done == rounds:
            raise KeyboardInterrupt

    return progress


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def statement(path):
    ledger = SiteFile.load(path).open_ledger()
    try:
        return ledger.statement()
    finally:
        ledger.close()


class DeployedGrid(InProcessGrid):
    """Runs the real sites' ClientApp, and keeps every message. `meddle` can intercept each one."""

    def __init__(self, paths, meddle=None, app=None):
        self.paths, self.traffic = list(paths.values()), []
        self.app = app or flower_raco.client_app()
        self.meddle = meddle or (lambda index, message, deliver: deliver(message))
        super().__init__(self._deliver, len(paths))

    def _deliver(self, message, context):
        index = context.node_config["partition-id"]
        config = {"site": str(self.paths[index])} if self.paths[index] else {}
        site = replace(context, node_config=config)
        reply = self.meddle(index, message, lambda sent: self.app(sent, site))
        self.traffic.append((index, message, reply))
        return reply

    def pull_messages(self, message_ids):
        return [reply for reply in super().pull_messages(message_ids) if reply is not None]


def with_envelope(message, envelope: Envelope):
    return Message(content=envelope.to_content(), metadata=message.metadata)


class InProcessWorker(Worker):
    """A worker that computes in this process, since a real one takes a second or more to start."""

    def start(self, file, grant):
        calculator, requests, kills = calculator_for(file, grant, operator.call), [], []

        def recv():
            try:
                return calculator.noisy_sums(*requests.pop())
            except Exception as error:
                raise EOFError from error

        self.pipe = Mock(send=requests.append, recv=recv)
        self.process = Mock(kill=lambda: kills.append(1), is_alive=lambda: not kills)


class Serving:
    """A stand-in for a ClientApp, with one long-lived `Service` for each site file."""

    def __init__(self, worker=InProcessWorker):
        self.services, self.worker = {}, worker

    def __call__(self, message, context):
        path = Path(context.node_config["site"])
        return self.services.setdefault(path, Service(path, make_worker=self.worker))(message)


def approve(paths, trained, runs=1, series=None, seconds=None):
    """Approve a job at each site. Without `seconds`, the deadlines are too short to wait for."""
    from flower_raco.tools.site_review import Review

    for path in paths.values():
        review = Review(SiteFile.load(path), trained, len(paths), series and series.stages)
        rounds = {release.name: seconds or 1e-3 for release, _ in review.plan.releases}
        assert all(remark.level != "problem" for remark in review.check_data(to_serve=True))
        review.pending.approve("job.toml", runs, Deadlines(rounds=rounds, snapshot=seconds or 1e-3))
