"""A validation: the private measurement of a fixed model, with the whole of a job's epsilon.

With labels and scores there are two rounds. The first counts the records by label and group, and
takes a rough histogram of the scores. The second has its bins where the scores turned out to lie.
Otherwise one round does. Where the model is a run, the first histogram has that run's own bins, so
that the two can be compared for drift.
"""

import re
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np

from flower_raco.analyses.evaluation import Evaluation
from flower_raco.analyses.evaluation_counts import EvaluationResult
from flower_raco.analyses.validated_model import ValidatedModel, same_cells, why_unchecked
from flower_raco.analysis import Analysis, EvaluatedModel
from flower_raco.assessment.drift import drift_between
from flower_raco.assessment.evidence import Outcomes, edges_from_histogram
from flower_raco.assessment.reliability import stated_probabilities
from flower_raco.assessment.results import Assessment, Calibration, ConstraintResult, Drift, Json
from flower_raco.budget import release
from flower_raco.constraints.base import Constraint
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.errors import PrivacyWarning, UserError
from flower_raco.core.privacy.plan import Release, Role, Stage
from flower_raco.core.spec.strata import Strata
from flower_raco.job.job import Job
from flower_raco.report.build import build_validation_report
from flower_raco.report.report import ModelUnderValidation
from flower_raco.run.run import Run
from flower_raco.run.validation import Validation

_SIZES, _HISTOGRAM = 0.19, 0.24
"""The relative budgets of the counts by label and group, and of the counts of predictions.

The verdicts rest on these two, which together get the largest share of the budget.
"""
_ROUGH_SCORES, _SCORES, _GROUP_SCORES, _POSITIONS = 0.06, 0.28, 0.2, 0.03
"""The relative budgets of the histograms of scores.

The noise in the positions is scaled down by a bin's width, so they need very little.
"""
_SCORES_OF_PEOPLE = 2.0
"""The factor on the scores' budgets if the job protects people, as each row then counts less."""


def validation_stages(job: Job, model: ValidatedModel, budget: float) -> list[Stage]:
    """Divide a privacy budget among the releases of a validation.

    Args:
        job: The job that the sites are sent, from `ValidatedModel.asked`.
        model: The model to measure.
        budget: The total budget, as mu^2 in Gaussian differential privacy.

    Returns:
        The stages, each with one release.
    """
    factor = _SCORES_OF_PEOPLE if job.data.person else 1.0
    counts = {"sizes": _SIZES, "histogram": _HISTOGRAM}
    if not (model.has_scores and job.data.labelled):
        shares = counts | {"scores": factor * _SCORES * bool(model.run)}
        return [Stage(releases=(release(Role.EVALUATION, shares, budget),))]
    has_groups = bool(Strata(job.data, job.crossings).group_columns)
    scores = {
        "scores": factor * _SCORES,
        "score_positions": factor * _POSITIONS * model.has_measurable_calibration,
        "group_scores": factor * _GROUP_SCORES * has_groups,
    }
    first = release(Role.PRELIMINARY, {"sizes": _SIZES, "scores": factor * _ROUGH_SCORES}, budget)
    second = release(Role.EVALUATION, {"histogram": _HISTOGRAM} | scores, budget)
    return [Stage(releases=(first,)), Stage(releases=(second,))]


@dataclass(frozen=True)
class _FixedModel(EvaluatedModel):
    """A model that was not fitted to the sites' records. An external one has no parameters."""

    parameters: Floats

    @property
    def model(self) -> Floats:
        return self.parameters


class _ValidatingEvaluation(Evaluation):
    """An evaluation that places its bins by a first histogram, and measures stated probabilities.

    `calibration` is that of the validated run, if it has one.
    """

    def __init__(
        self, schedule: RoundSchedule, parameters: Floats, calibration: Calibration | None
    ) -> None:
        super().__init__(schedule, _FixedModel(parameters))
        self._calibration, self._first = calibration, self.plan.release_in(1)
        if calibration:
            self.kept[f"{self._first.name}.score_edges"] = np.array(calibration.edges)

    def first_scores(self) -> tuple[Floats, float] | None:
        """Return any first histogram of scores and its noise, in effective numbers of rows."""
        scores = self.scores(self._first)
        unit = Outcomes(self.results()["training"].histogram, self.plan.strata).unit
        return (scores.counts / unit, scores.sigma / unit) if scores else None

    def _place_bins(self, release: Release) -> None:
        rough = self.scores(self._first)
        assert rough
        edges = edges_from_histogram(rough.counts, rough.sigma, rough.edges)
        self.kept[f"{release.name}.score_edges"] = edges

    def _result(self, release: Release) -> EvaluationResult:
        result, positions = super()._result(release), self.scores(release, "score_positions")
        if not (result.scores and positions):
            return result
        released = result.scores.counts, positions.counts, positions.sigma, positions.edges
        return result._replace(stated=stated_probabilities(*released, self._calibration))


class Validator(Coordinator[Validation]):
    """Runs the rounds of a validation, on any Flower grid, simulated or deployed.

    Args:
        job: The job as the user wrote it. The sites get the copy that `model.asked` makes of it.
        model: The model to measure.
        labelled: Whether the sites read the label. If not, only the constraints that need no
            label are checked.

    Attributes:
        has_begun: Whether the sites may have been contacted, and so budget may have been spent.

    Raises:
        UserError: If the model does not suit the job, or there is nothing to check.
    """

    _trials = ("validate",)

    def __init__(self, job: Job, model: ValidatedModel, labelled: bool = True) -> None:
        self._given_job, self._validated, self._start = job, model, model.run
        self.job = model.asked(job, labelled)
        if not (labelled or model.run) and all(
            why_unchecked(c, job, False) for c in job.constraints
        ):
            raise UserError("no constraint of the job can be checked without labels")
        self.stages = partial(validation_stages, self.job, model)
        self.has_begun = False
        if model.run and not model.run.origin.private:
            message = f"{model.run.origin.title} is not private, and every site is sent its weights"
            warnings.warn(message, PrivacyWarning, stacklevel=2)

    def _use_job(self, job: Job) -> None:
        if (job.data, job.federation) != (self.job.data, self.job.federation):
            raise UserError("the validation began with other options; resume it with the same ones")
        self.job = job

    def _prepare(self) -> None:
        super()._prepare()
        self.has_begun = True
        start = self._start
        self._parameters = start.parameters(self._model, self.job.data) if start else np.zeros(0)

    def _analysis(self, schedule: RoundSchedule) -> Analysis:
        calibration = self._start.run.typed_report.calibration if self._start else None
        self._evaluation = _ValidatingEvaluation(schedule, self._parameters, calibration)
        return self._evaluation

    def _outcome(self) -> Validation:
        job, schema, start = self._given_job, self.job.data, self._start
        # The model is measured by the job's costs, or else by those that it was trained for.
        costed = schema.model_copy(update={"costs": job.data.costs or schema.costs})
        measured = self._evaluation.assessment(self.job.model_copy(update={"data": costed}))
        findings = self._with_unchecked_constraints(measured)
        if start:
            findings["drift"] = self._drift(start.run, Assessment(**findings))
        findings["model"] = start.run.job.model.kind if start else "external"
        findings["validated"] = ModelUnderValidation(
            run=self._origin,
            outputs=schema.external,
            kind=self._validated.kind,
            columns=schema.read_by_model,
            labelled=schema.labelled,
        )
        report = build_validation_report(job, self._run_summary, findings)
        return Validation(job, report.as_json())

    def _drift(self, run: Run, results: Assessment) -> Drift:
        """Compare the shares that mean the same in the run's job as in this one."""
        training, was, now = run.typed_report, run.job.data, self.job.data
        # Shares cannot be compared if only one job counts people, or if they are weighted apart.
        if (was.person, was.weight) != (now.person, now.weight):
            return Drift(shifted=False, shares=[])
        groups = [
            each
            for each in training.groups
            if each.column in now.columns
            and same_cells(was.columns[each.column], now.columns[each.column])
        ]
        is_split = training.records_set_aside is not None
        comparable = training.model_copy(update={"groups": groups})
        # Before 0.6, a person's rows had other weights in the histogram of scores.
        is_reweighted = now.person and re.match(
            r"0\.[0-5]\.", training.versions.get("flower-raco", "")
        )
        scores = None if is_reweighted else self._evaluation.first_scores()
        return drift_between(comparable, is_split, results, scores, now.person)

    def _with_unchecked_constraints(self, findings: Json) -> Json:
        """Put an undecided result, with its reason, in place of each unchecked constraint's."""
        job, labelled = self._given_job, self.job.data.labelled
        results, unchecked = list(findings["constraints"]), set()
        for index, constraint in enumerate(job.constraints):
            if reason := why_unchecked(constraint, job, labelled):
                unchecked.add(results[index].name)
                results[index] = _unchecked(constraint, reason)
        by_site = {
            site: own.model_copy(
                update={"constraints": [c for c in own.constraints if c.name not in unchecked]}
            )
            for site, own in findings.get("by_site", {}).items()
        }
        return findings | {"constraints": results} | ({"by_site": by_site} if by_site else {})


def _unchecked(constraint: Constraint, reason: str) -> ConstraintResult:
    """Return the result of a constraint that the validation could not measure."""
    return ConstraintResult(
        name=constraint.title,
        limit="at least" if constraint.is_floor else "at most",
        bound=constraint.bound,
        estimate=None,
        interval=list(constraint.reach),
        verdict="undecided",
        on=constraint.on,
        worst=None,
        advice=f"This constraint was not checked. {reason}",
    )
