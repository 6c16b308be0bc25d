"""What a data holder verifies before simulated sites go on with a stopped run."""

from collections.abc import Sequence

import numpy as np

from flower_raco.arrays import Floats
from flower_raco.client.fingerprints import changed
from flower_raco.client.simulated import InMemory
from flower_raco.constraints.histogram import count_sizes
from flower_raco.errors import warn_of_data
from flower_raco.job.job import Job
from flower_raco.report.folder import FINGERPRINT, RunFolder
from flower_raco.server.checkpoint import Charter, read_checkpoint

_FAR = 6.0
"""How many deviations a stratum's size may lie from the survey's before records count as changed.

Noise leaves one of 5,000 strata this far out once in 100,000 runs.
"""
_ROUNDING = 0.01
"""How far a released size may lie from the true one without any noise, in people."""


def require_resumable(
    folder: RunFolder, job: Job, names: Sequence[str], stores: Sequence[InMemory]
) -> None:
    """Refuse to resume with another job or other sites.

    If the stopped run kept no fingerprints, also refuse records whose strata's sizes are far from
    its survey's, and otherwise warn that a small change cannot be seen.
    """
    if not folder.checkpoint.exists():
        return
    charter, state = read_checkpoint(folder.checkpoint)
    charter.require_same(folder.path, job, names)
    taken_late = folder.scratch / "fingerprints-are-late"
    if not any(folder.scratch.glob(f"*{FINGERPRINT}")):
        if (sizes := state.get("analysis.kept.training.sizes")) is not None:
            _require_as_surveyed(charter, sizes, dict(zip(names, stores, strict=True)))
        folder.scratch.mkdir(mode=0o700, exist_ok=True)
        taken_late.touch()
    if taken_late.exists():
        warn_of_data(
            "this run kept no fingerprint of its records, so a small change to them cannot be "
            "seen; its verdicts hold only if the data is as it was when the run began"
        )


def _require_as_surveyed(charter: Charter, sizes: Floats, stores: dict[str, InMemory]) -> None:
    plan, strata, gaps = charter.plan, charter.plan.strata_of(charter.sites), -sizes
    for name, store in stores.items():
        located = strata.locate(store.training.labels, store.training.codes, name)
        gaps += count_sizes(located, np.outer(strata.weights, store.training.weights), strata.count)
    survey = next(release for release, _ in plan.releases if "sizes" in plan.spans(release))
    tolerance = _FAR * plan.sigma(survey, "sizes") + _ROUNDING
    if np.abs(gaps).max() > tolerance or abs(gaps.sum()) > tolerance * len(gaps) ** 0.5:
        raise changed("the records")
