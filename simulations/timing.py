"""Guesses from the time of a site's reply whether it holds one record.

The job's classes are "Alice" and "none", so it picks which of the site's rows count. Either no
other does, or as many as fill a network's micro-batch, so that hers starts another. The clock is
read right around the site's own code, with none of a line's jitter to hide in.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from flwr.clientapp import ClientApp
from scipy.stats import binomtest

from flower_raco import Job
from flower_raco.core.base.arrays import Floats
from flower_raco.core.site.approvals import Approval
from flower_raco.core.site.deadlines import allows_whitening
from flower_raco.core.site.protocol import ENROL, RELEASE, Enrolment, Envelope, Invitation, Round
from flower_raco.core.site.serving import Service
from flower_raco.core.site.site_file import Serve, SiteFile
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.tools.site_review import Review
from flower_raco.tools.site_setup import create_site, site_file_text
from flower_raco.transport.in_process import InProcessGrid, message_to
from simulations.deployment import overruns_in
from simulations.runner import Row, tracked

CASES = (("linear", 1_990, False), ("mlp", 2_000, False), ("mlp", 2_000, True))
"""Each is a model, its column's categories, and whether the other rows fill a micro-batch."""
ROWS = 1_024
"""A low ceiling on rows makes the deadlines tight."""
_LESSONS = 20
"""Rounds of each site, with and without her, from which the guesser learns its threshold."""


class Hasty(Service):
    """The control: a serving site that replies as soon as its work is done."""

    @contextmanager
    def deadline(self, approval: Approval, usual: float) -> Iterator[None]:
        yield


def run(
    tries: int, rows: int = ROWS, cases: Sequence[tuple[str, int, bool]] = CASES
) -> pd.DataFrame:
    """Two rows for each case: with deadlines, and without, to show where the guesser works."""
    found = []
    for model, categories, is_filled in cases:
        job = _job(model, categories, tries)
        others = job.model.build(job.data).micro_batch if is_filled else 0
        for service in (Service, Hasty):
            with tempfile.TemporaryDirectory() as name:
                guessed = _guessed(_timers(Path(name), job, rows, others, service), tries)
                case = {"model": model, "other_rows": others, "deadlines": service is Service}
                found.append({**case, **guessed, "overruns": overruns_in(Path(name))})
    return pd.DataFrame(found).round(3)


def _job(model: str, categories: int, tries: int) -> Job:
    columns = {"g": {"categories": list(range(categories))}}
    tables = {
        "data": {"label": "name", "classes": ["Alice", "none"], "columns": columns},
        "privacy": {"epsilon": 0.1, "delta": 1e-5},
        "model": {"kind": model},
        "strategy": {"steps": tries + _LESSONS, "sample_rate": 1.0},
    }
    return Job.checked(tables, "the job")


def _timers(
    folder: Path, job: Job, rows: int, counted: int, service: type[Service]
) -> list[Callable[[], float]]:
    """For a site without her and one with her, a function that times its next round."""
    names = ["none" if at < counted else f"p{at}" for at in range(rows)]
    others = "name,g\n" + "".join(f"{name},{at % 3}\n" for at, name in enumerate(names))
    timers, deadlines = [], None
    for name, her in (("absent", ""), ("joined", "Alice,1\n")):
        path = folder / name / "site.toml"
        path.parent.mkdir()
        path.with_name("data.csv").write_text(others + her)
        serve = Serve(max_rows=rows + 1)
        create_site(path, site_file_text("a", "data.csv", None, None, 1, 1e-4, None, serve), "sum")
        review = Review(SiteFile.load(path), job, 1)
        deadlines = deadlines or review.deadlines()  # They are public, and the same in both worlds.
        list(review.check_data(to_serve=True))
        review.pending.approve(name, 1, deadlines)
        timers.append(_timer(service(path), review))
    return timers


def _timer(answer: Service, review: Review) -> Callable[[], float]:
    plan, training, grid = review.plan, "0" * 32, InProcessGrid(ClientApp(), 1)
    invitation = Envelope(Invitation(training=training, plan=plan).to_bytes())
    enrolled = Envelope.from_content(answer(message_to(2, ENROL, invitation, grid)).content)
    roster, numbers = (Enrolment.from_bytes(enrolled.header),), iter(range(1, plan.rounds))
    basis = np.ones((plan.data.width,) * 2) if allows_whitening(plan) else None
    broadcast = Broadcast(review.model.build(plan.data).initial(), basis=basis).to_bytes()

    def timed() -> float:
        header = Round(training=training, number=next(numbers), roster=roster).to_bytes()
        message = message_to(2, RELEASE, Envelope(header, broadcast), grid)
        start = time.perf_counter()
        reply = answer(message)
        seconds = time.perf_counter() - start
        assert reply.has_content(), reply.error
        return seconds

    timed()  # The survey.
    return timed


def _guessed(timers: list[Callable[[], float]], tries: int) -> Row:
    lessons: Floats = np.array([[timer() for timer in timers] for _ in range(_LESSONS)])
    without, with_her = np.median(lessons, axis=0)
    is_there = np.random.default_rng().permutation(tries) % 2
    seconds = np.array([timers[secret]() for secret in tracked(is_there, "timing")])
    guesses = np.abs(seconds - with_her) < np.abs(seconds - without)
    right = int((guesses == is_there).sum())
    return {
        "tries": tries,
        "right": right,
        "p_value": binomtest(right, tries).pvalue,
        "ms_without": 1e3 * np.median(seconds[is_there == 0]),
        "ms_with": 1e3 * np.median(seconds[is_there == 1]),
    }
