"""The check on people who are set aside, by which a network's rates on new records are judged.

A network can fit so many numbers that an allowance for overfitting would leave most verdicts
undecided. People whom it was not fitted to need none. No step touches them, so their check may
spend the whole budget again.
"""

from collections.abc import Sequence

import numpy as np

from flower_raco.constraints.strata import Strata
from flower_raco.job.job import Job
from flower_raco.job.spares import with_spares
from flower_raco.privacy import accounting
from flower_raco.privacy.budget import release
from flower_raco.privacy.plan import Role, Stage

SHARE = 0.25
"""The chance with which each person is set aside from a network's training.

A rate among them has twice the sampling error of everyone's, and about the noise of the default
check on everyone. More would narrow the intervals only slowly, and starve the rarest class.
"""
_PARTS = {"sizes": 0.4, "histogram": 0.6}
"""The split that leaves the least noise in a rate near 0.2 or 0.8, whatever the classes.

With K classes, the best shares for a rate r are in the ratio of |r - 1/K| to 1 - 1/K.
"""
_PARTS_WITH_HITS = {"sizes": 0.3, "histogram": 0.22, "hits": 0.48}
"""The split where the verdicts follow from `hits`, and the histogram only serves the report."""
_SCORES, _SCORES_OF_PEOPLE = 0.18, 0.6
"""The further share of the histogram of scores. With `person`, a row counts for less in it."""


def is_needed(job: Job, stages: Sequence[Stage]) -> bool:
    """Whether a job trains a network under a constraint on new records, and has a final check.

    A frontier has none, since it returns the model of every trial.

    Args:
        job: The job that is planned.
        stages: The job's stages, at any budget.
    """
    is_about_new = any(constraint.on == "population" for constraint in job.constraints)
    is_checked = any(stage.role is Role.CHECK and not stage.releases[0].trial for stage in stages)
    return is_about_new and is_checked and not job.model.is_linear


def with_check_aside(job: Job, stages: Sequence[Stage], losses: int, strata: Strata) -> list[Stage]:
    """Add the check on those set aside, calibrated to the job's whole epsilon on its own side.

    Args:
        job: The job that is planned.
        stages: All the other stages, already calibrated.
        losses: How many sites the training may go on without.
        strata: The plan's strata.
    """
    held_out = [stage for stage in stages if stage.releases[0].records == "held_out"]
    parts = _PARTS_WITH_HITS if _follows_from_hits(job, strata) else _PARTS
    shares = parts | {"scores": _SCORES_OF_PEOPLE if job.data.person else _SCORES}

    def side(budget: float) -> list[Stage]:
        check = release(Role.CHECK, shares, budget, name="set_aside", set_aside=True)
        own = [Stage(releases=(check,))]
        # Someone who is set aside may be in a held-out table too.
        return [*(with_spares(own, losses) if losses else own), *held_out]

    fitted = [stage for stage in stages if stage not in held_out]
    return [*fitted, *accounting.calibrate(side, job.privacy.epsilon, job.privacy.delta)]


def _follows_from_hits(job: Job, strata: Strata) -> bool:
    """Whether no rate on new records tells one wrong prediction from another, as a recall does not.

    With two classes there is only one wrong prediction, and the histogram has all that `hits` has.
    """
    wrong_classes = len(job.data.classes) - 1
    constraints = [each.rows(strata) for each in job.constraints if each.on == "population"]
    if wrong_classes == 1 or not all(rows.reads_label for rows in constraints):
        return False
    wrong = (
        events[:, ~rows.partition.correct].reshape(-1, wrong_classes)
        for rows in constraints
        for events in (rows.of, rows.among)
    )
    return not any(np.ptp(each, axis=1).any() for each in wrong)
