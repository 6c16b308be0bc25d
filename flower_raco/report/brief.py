"""The summary at the top of the report, in sentences for a reader who knows no statistics."""

import math
from dataclasses import dataclass
from typing import ClassVar

from flower_raco.assessment.results import ConstraintResult, Estimated
from flower_raco.constraints.base import Constraint
from flower_raco.constraints.within import phrase_for
from flower_raco.core.base.errors import listing
from flower_raco.job.job import Job
from flower_raco.report.report import Report
from flower_raco.report.weights import weighting_note

_MODELS = {
    "linear": "A linear model",
    "additive": "An additive model",
    "pairs": "An additive model with interactions of pairs of columns",
    "custom": "The job's own neural network",
}
_REQUIREMENTS = {
    "demographic_parity": "How often {value} is predicted may differ by at most {bound} {between}.",
    "equal_opportunity": "The share of true {value} cases that are found may differ by at most "
    "{bound} {between}.",
    "equalized_odds": "The rate of each kind of mistake may differ by at most {bound} {between}.",
    "accuracy_parity": "How often the model is right may differ by at most {bound} {between}.",
    "parity_ratio": "Each group by {by} must get the prediction {value} at least {bound} as often "
    "as {other}.",
    "false_negative_rate": "At most {bound} of the true {value} cases may be missed{each}.",
    "false_positive_rate": "At most {bound} of the cases that are not {value} may be predicted as "
    "{value}{each}.",
    "positive_rate": "At most {bound} of all cases may be predicted as {value}{each}.",
    "coverage": "At least {bound} of all cases must be predicted as {value}{each}.",
    "recall": "At least {bound} of the true {value} cases must be found{each}.",
    "precision": "At least {bound} of the predictions of {value} must be right{each}.",
    "churn": "At most {bound} of the predictions may differ from the earlier predictions{each}.",
}
"""The sentence that states each kind of constraint. Other kinds get a generic sentence."""
_GAPS = "demographic_parity", "equal_opportunity", "equalized_odds", "accuracy_parity"
"""The constraints whose metric is a difference of rates, and so is shown in percentage points."""
_MAX_ORDERED = 30
"""The most monotone columns of one direction that the summary names."""
_MAX_AUC_INTERVAL = 0.5
"""An AUC with an interval this wide could be random or perfect, so the summary leaves it out."""
_VERDICTS = {
    "met": "It holds",
    "missed": "It does not hold",
    "undecided": "It is too close to tell whether it holds",
}


@dataclass(frozen=True)
class Brief:
    """The sentences that summarise a training run.

    Attributes:
        job: The run's job.
        report: The run's report.
    """

    job: Job
    report: Report
    measured_records: ClassVar[str] = "the training records"
    """What the sentences call the records that were measured, unless those were set aside."""

    @property
    def model(self) -> str:
        """What kind of model was trained, what it predicts, and from which columns."""
        schema = self.job.data
        model = _MODELS.get(self.report.model, "A neural network")
        outcomes = f" ({listing(map(str, schema.classes), 6)})" if schema.classes else ""
        columns = listing(schema.read_by_model, 6)
        text = f"{model} that predicts {schema.label}{outcomes} from {columns}."
        for way, never in (("increasing", "falls"), ("decreasing", "rises")):
            if names := [name for name, each in schema.features.items() if each.monotone == way]:
                ordered, outcome = listing(names, _MAX_ORDERED), schema.classes[1]
                text += f" The probability of {outcome} never {never} with any of: {ordered}."
        return text

    @property
    def data(self) -> str:
        """Sentences on the number of records, the sites, and the share held out for evaluation."""
        report = self.report
        count = f"About {report.records:,}" if report.records else "The"
        sites = f"{report.sites} sites" if report.sites > 1 else "one site"
        text = f"{count} {report.units} at {sites}: {listing(report.site_names, 10)}."
        if report.protects_sites:
            text = f"The tables of {sites}, each counted once: {listing(report.site_names, 10)}."
        if report.weight:
            text += f" {weighting_note(report.weight, report.weights)}"
        if report.set_aside:
            share = f"{100 * report.set_aside:g}%"
            text += (
                f" About {share} were set aside at random to evaluate the model, not to train it."
            )
        if report.shows_sites:
            text += " Each site's own statistics are shown to the others, and to any reader."
        return text

    @property
    def requirements(self) -> list[tuple[str, str]]:
        """Each constraint's verdict (met, missed or undecided), paired with a plain explanation.

        The explanation says what the constraint requires and whether it holds.
        """
        pairs = zip(self.job.constraints, self.report.constraints, strict=False)
        return [(r.verdict, f"{self._requirement(c, r)} {self._outcome(c, r)}") for c, r in pairs]

    @property
    def quality(self) -> str:
        """The model's accuracy, cost and AUC, or a regression's error, in everyday words."""
        report, sentences = self.report, []
        if report.has_rates and report.accuracy.estimate is not None:
            is_split = report.records_set_aside is not None
            which = "the records set aside" if is_split else self.measured_records
            sentences.append(
                f"On {which}, its prediction is right about "
                f"{100 * report.accuracy.estimate:.0f} times in 100."
            )
        if (cost := report.mean_cost) and cost.interval and cost.estimate is not None:
            mean, least, most = map(_rounded, (cost.estimate, *cost.interval))
            sentences.append(
                f"By the job's costs of mistakes, a prediction costs about {mean} on average "
                f"(from {least} to {most}), where always predicting “{cost.constant_class}” "
                f"would cost about {_rounded(cost.constant_cost or 0)}."
            )
        low, high = (report.auc and report.auc.interval) or (0, 0)
        if report.auc and report.auc.estimate is not None and high - low < _MAX_AUC_INTERVAL:
            sentences.append(
                "Given one case with an outcome and one without, the model gives the first a "
                f"higher probability about {100 * report.auc.estimate:.0f} times in 100, where "
                "guessing gets 50."
            )
        if report.rmse and report.rmse.estimate is not None:
            sentences.append(self._regression_error(report.rmse, report.r_squared))
        return " ".join(sentences)

    @property
    def privacy(self) -> str:
        """What epsilon means, as a limit on guessing whether someone's data were used."""
        report = self.report
        if not report.private or report.epsilon is None:
            return "Nothing limits what this model or this report may reveal about anyone."
        secret = "whether one person's records were" if report.person else "whether one record was"
        if report.protects_sites:
            secret = "whether any of one site's records were"
        if report.neighbours == "replace":
            secret = "which of two possible records was"
        seen = "the model and this report" if report.trust == "trusted" else "every message sent"
        seen = "this folder" if report.is_pure else seen
        times = _best_guess(report.stated.epsilon, report.stated.delta)
        if report.counted and report.is_pure:
            seen += " and the folders pure/ of the runs behind this model"
        elif report.counted:
            seen += " and what was released by the runs and data descriptions behind this model"
        sentences = [
            f"Suppose that someone knows all the other records, sees {seen}, and wants to learn "
            f"{secret} used. If that was a coin toss to them before, they can now guess right at "
            f"most {times:g} times in 100."
        ]
        if report.counted and not report.is_pure:
            sentences.append("This holds against anyone whom none of those runs had to trust.")
        if report.may_omit_expenses:
            sentences.append(
                "That number is higher if the earlier runs used a data description or an anchor "
                "model (one that training was pulled towards) that their reports do not list."
            )
        if report.uncounted:
            is_limited = all(each.private for each in report.uncounted)
            limit = "the limit is not known" if is_limited else "there is no limit"
            sentences.append(f"For anyone in a run or description that is not counted, {limit}.")
        if report.conditional or (report.anchor and not report.anchor_run):
            sentences.append("This holds only under the conditions on this page.")
        return " ".join(sentences)

    def _regression_error(self, rmse: Estimated, r_squared: Estimated | None) -> str:
        """Describe a regression's RMSE and R squared."""
        opening = "On new cases, a" if self.report.set_aside else "A"
        text = f"{opening} prediction is typically off by about {_rounded(rmse.estimate or 0)}"
        if not rmse.interval:
            return f"{text}."
        low, high = map(_rounded, rmse.interval)
        text += f"; that typical error could be from {low} to {high}."
        if r_squared and r_squared.interval and r_squared.interval[0] > 0:
            least, most = r_squared.interval
            text += f" The model explains from {least:.0%} to {most:.0%} of the label's variance."
        elif r_squared and r_squared.estimate and r_squared.estimate > 0:
            text += " The results cannot show that the model does better than predicting the mean."
        return text

    def _requirement(self, constraint: Constraint, result: ConstraintResult) -> str:
        """Return a sentence on what a constraint requires, for a reader who knows no statistics."""
        segments = phrase_for(constraint.within)
        separately = f" This must hold separately{segments}." if segments else ""
        return self._bound_in_words(constraint, result) + separately

    def _bound_in_words(self, constraint: Constraint, result: ConstraintResult) -> str:
        """Return a sentence that states a constraint's metric and its bound."""
        template = _REQUIREMENTS.get(constraint.kind)
        if template is None:
            return f"The metric “{result.name}” must be {result.limit} {result.bound:g}."
        schema = self.job.data
        classes = getattr(constraint, "classes", ()) or schema.classes[-schema.outputs :]
        by = " and ".join(name.lstrip("@") for name in getattr(constraint, "by", ()))
        to_rest = getattr(constraint, "compare", None) == "rest"
        text = template.format(
            value=f"“{classes[0]}”" if len(classes) == 1 else "“X”",
            bound=_amount(constraint, result.bound),
            by=by,
            each=f", in each group by {by}" if by else "",
            between=f"between each group by {by} and everyone else"
            if to_rest
            else f"between groups by {by}",
            other="everyone else does, and the reverse" if to_rest else "any other group",
        )
        has_several = len(classes) > 1 and "{value}" in template
        return f"For each X of {listing(map(str, classes), 6)}: {text}" if has_several else text

    def _outcome(self, constraint: Constraint, result: ConstraintResult) -> str:
        """Say whether a constraint holds, for which records, and what its estimate is."""
        # An adapted run's intervals do not allow for overfitting, so they say nothing of new cases.
        is_about_new = result.on == "population" and not self.report.adapted
        which = "new cases from the same source" if is_about_new else self.measured_records
        scope = f", {result.scope}" if result.scope else ""
        text = f"{_VERDICTS[result.verdict]} for {which}{scope}."
        if result.estimate is not None:
            text += f" The estimate is about {_amount(constraint, round(result.estimate, 3))}."
        training = result.on_records
        if training and training.estimate is not None:
            amount = _amount(constraint, round(training.estimate, 3))
            verdict = _VERDICTS[training.verdict].lower()
            text += f" On {self.measured_records} it is about {amount}, and {verdict}."
        return text


def _rounded(value: float) -> str:
    """Format a number to three significant digits, with thousands separators."""
    return f"{float(f'{value:.3g}'):,.12g}"


def _best_guess(epsilon: float, delta: float) -> float:
    """Return an attacker's best success rate between two equally likely neighbouring data sets.

    The rate is a percentage, rounded up to one decimal.
    """
    probability = min((1 + delta * math.exp(-epsilon)) / (1 + math.exp(-epsilon)), 1)
    return math.ceil(1000 * probability) / 10


def _amount(constraint: Constraint, value: float) -> str:
    """Format a value of a constraint's metric with its unit: percent, points or none."""
    if constraint.kind not in _REQUIREMENTS:
        return f"{value:g}"
    return f"{100 * value:g}" + (" percentage points" if constraint.kind in _GAPS else "%")
