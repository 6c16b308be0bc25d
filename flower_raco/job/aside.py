"""The check on people who are set aside, by which a network's rates on new records are judged.

A network can fit so many numbers that an allowance for overfitting would leave most verdicts
undecided. People whom it was not fitted to need none. No step touches them, so their check may
spend the whole budget again.
"""

from collections.abc import Sequence

from flower_raco.job.job import Job
from flower_raco.job.spares import with_spares
from flower_raco.privacy import accounting
from flower_raco.privacy.budget import release
from flower_raco.privacy.plan import Role, Stage

SHARE = 0.3
"""The chance with which each person is set aside from a network's training.

A rate among this share, with the whole budget, has the noise that it would have among everyone
with 0.3^2 = 9% of the budget. That is what the default check of the training records gets.
"""
_PARTS = {"sizes": 0.4, "histogram": 0.6}
"""The split that leaves the least noise in a rate near 0.2 or 0.8, whatever the classes.

With K classes, the best shares for a rate r are in the ratio of |r - 1/K| to 1 - 1/K.
"""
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


def with_check_aside(job: Job, stages: Sequence[Stage], losses: int) -> list[Stage]:
    """Add the check on those set aside, calibrated to the job's whole epsilon on its own side.

    Args:
        job: The job that is planned.
        stages: All the other stages, already calibrated.
        losses: How many sites the training may go on without.
    """
    held_out = [stage for stage in stages if stage.releases[0].records == "held_out"]
    shares = _PARTS | {"scores": _SCORES_OF_PEOPLE if job.data.person else _SCORES}

    def side(budget: float) -> list[Stage]:
        check = release(Role.CHECK, shares, budget, name="set_aside", set_aside=True)
        own = [Stage(releases=(check,))]
        # Someone who is set aside may be in a held-out table too.
        return [*(with_spares(own, losses) if losses else own), *held_out]

    fitted = [stage for stage in stages if stage not in held_out]
    return [*fitted, *accounting.calibrate(side, job.privacy.epsilon, job.privacy.delta)]
