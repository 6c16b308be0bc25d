"""The report's first screen, in sentences for a reader who knows no statistics."""

import math
from dataclasses import dataclass

from flower_raco.assessment.results import ConstraintResult, Estimated
from flower_raco.constraints.named import Constraint
from flower_raco.core.base.errors import listing
from flower_raco.job.job import Job
from flower_raco.report.report import Report

_MODELS = {
    "linear": "A linear model",
    "additive": "An additive model",
    "custom": "The job's own neural network",
}
_REQUIREMENTS = {
    "demographic_parity": "How often {value} is predicted may differ by at most {bound} {between}.",
    "equal_opportunity": "The share of true {value} cases that are found may differ by at most "
    "{bound} {between}.",
    "equalized_odds": "Each kind of mistake may differ in its rate by at most {bound} {between}.",
    "accuracy_parity": "How often the model is right may differ by at most {bound} {between}.",
    "parity_ratio": "Of the groups by {by}, each must get the prediction {value} at least {bound} "
    "as often as {other}.",
    "false_negative_rate": "At most {bound} of the true {value} cases may be missed{each}.",
    "false_positive_rate": "At most {bound} of the cases that are not {value} may be predicted as "
    "that{each}.",
    "positive_rate": "At most {bound} of all cases may be predicted as {value}{each}.",
    "coverage": "At least {bound} of all cases must be predicted as {value}{each}.",
    "recall": "At least {bound} of the true {value} cases must be found{each}.",
    "precision": "At least {bound} of the predictions of {value} must be right{each}.",
    "churn": "At most {bound} of the predictions may differ from the earlier ones{each}.",
}
_GAPS = "demographic_parity", "equal_opportunity", "equalized_odds", "accuracy_parity"
_TOO_WIDE = 0.5
"""An AUC whose interval is so wide could be guessing or perfect, so no sentence tells of it."""
_VERDICTS = {
    "met": "It holds",
    "missed": "It does not hold",
    "undecided": "It is too close to tell whether it holds",
}


@dataclass(frozen=True)
class Brief:
    job: Job
    report: Report

    @property
    def trained(self) -> str:
        schema = self.job.data
        model = _MODELS.get(self.report.model, "A neural network")
        outcomes = f" ({listing(map(str, schema.classes), 6)})" if schema.classes else ""
        columns = listing(schema.read_by_model, 6)
        return f"{model} that predicts {schema.label}{outcomes} from {columns}."

    @property
    def data(self) -> str:
        report = self.report
        unit = "people" if report.person else "records"
        count = f"About {report.records:,} {unit}" if report.records else f"The {unit}"
        sites = f"{report.sites} sites" if report.sites > 1 else "one site"
        said = f"{count} at {sites}: {listing(report.site_names, 10)}."
        if report.set_aside:
            share = f"{100 * report.set_aside:g}%"
            said += (
                f" About {share} were set aside at random, to judge the model and not to fit it."
            )
        return said

    @property
    def requirements(self) -> list[tuple[str, str]]:
        """Each constraint's verdict, and the sentences that say what it asks and how it fared."""
        pairs = zip(self.job.constraints, self.report.constraints, strict=False)
        return [(r.verdict, f"{self._asked(c, r)} {self._found(c, r)}") for c, r in pairs]

    @property
    def quality(self) -> str:
        report, said = self.report, []
        if report.has_rates and (accuracy := report.accuracy.estimate) is not None:
            whom = "set aside" if report.records_set_aside is not None else "it was trained on"
            said.append(
                f"On the records {whom}, its prediction is right about {100 * accuracy:.0f} times "
                "in 100."
            )
        low, high = (report.auc and report.auc.interval) or (0, 0)
        if report.auc and report.auc.estimate is not None and high - low < _TOO_WIDE:
            said.append(
                "Of two cases, one with an outcome and one without, it gives the first the higher "
                f"risk about {100 * report.auc.estimate:.0f} times in 100, where guessing gets 50."
            )
        if report.rmse and report.rmse.estimate is not None:
            said.append(self._errors(report.rmse, report.r_squared))
        return " ".join(said)

    def _errors(self, rmse: Estimated, fit: Estimated | None) -> str:
        whom = "On new cases, a" if self.report.set_aside else "A"
        said = f"{whom} prediction is typically off by about {_rounded(rmse.estimate or 0)}"
        if not rmse.interval:
            return f"{said}."
        low, high = map(_rounded, rmse.interval)
        said += f"; that figure could be from {low} to {high}."
        if fit and fit.interval and fit.interval[0] > 0:
            least, most = (f"{end:.0%}" for end in fit.interval)
            said += f" It explains from {least} to {most} of how the label varies."
        elif fit and fit.estimate and fit.estimate > 0:
            said += " The figures cannot show that it does better than predicting the mean."
        return said

    @property
    def privacy(self) -> str:
        """What epsilon means, as a limit on guessing whether someone took part."""
        report = self.report
        if not report.private or report.epsilon is None:
            return "Nothing limits what this model or this report may reveal about anyone."
        secret = "whether one person's records were" if report.person else "whether one record was"
        if report.neighbours == "replace":
            secret = "which of two possible records was"
        seen = "the model and this report" if report.trust == "trusted" else "all that was sent"
        times = _best_guess(report.stated.epsilon, report.stated.delta)
        if report.counted:
            seen += " as well as what the runs behind this one released"
        said = [
            f"Suppose that someone knows all the other records, sees {seen}, and wants to learn "
            f"{secret} used. If that was a coin toss to them before, they can now guess right at "
            f"most {times:g} times in 100."
        ]
        if report.counted:
            said.append("That holds against those whom none of the runs trusted.")
        if report.may_omit_expenses:
            said.append("A description or an anchor that their reports do not list would raise it.")
        if report.uncounted:
            is_limited = all(each.private for each in report.uncounted)
            limit = "the limit is not known" if is_limited else "there is no limit"
            said.append(f"For anyone who is in what is not counted, {limit}.")
        if report.conditional or (report.anchor and not report.anchor_run):
            said.append("That holds only under the conditions on this page.")
        return " ".join(said)

    def _found(self, constraint: Constraint, constraint_result: ConstraintResult) -> str:
        # An adapted run's intervals do not allow for its fit, and so promise nothing of new cases.
        is_of_new = constraint_result.on == "population" and not self.report.adapted
        whom = "new cases from the same source" if is_of_new else "the records it was trained on"
        scope = f", {constraint_result.scope}" if constraint_result.scope else ""
        said = [f"{_VERDICTS[constraint_result.verdict]} for {whom}{scope}."]
        if constraint_result.estimate is not None:
            said.append(
                f"The figure is about {_amount(constraint, round(constraint_result.estimate, 3))}."
            )
        own = constraint_result.on_records
        if own and own.estimate is not None:
            amount = _amount(constraint, round(own.estimate, 3))
            there = _VERDICTS[own.verdict].lower()
            said.append(f"On the records it was trained on, it is about {amount}, and {there}.")
        return " ".join(said)

    def _asked(self, constraint: Constraint, constraint_result: ConstraintResult) -> str:
        if constraint.kind not in _REQUIREMENTS:
            return f"The figure “{constraint_result.name}” must be {constraint_result.limit} {constraint_result.bound:g}."
        schema = self.job.data
        chosen = getattr(constraint, "classes", ()) or schema.classes[-schema.outputs :]
        value = f"“{chosen[0]}”" if len(chosen) == 1 else "“X”"
        by = " and ".join(name.lstrip("@") for name in getattr(constraint, "by", ()))
        each, bound = (
            f", in each group by {by}" if by else "",
            _amount(constraint, constraint_result.bound),
        )
        words = {"between": f"between groups by {by}", "other": "any other"}
        if getattr(constraint, "compare", None) == "rest":
            between = f"between each group by {by} and everyone else"
            words = {"between": between, "other": "everyone else does, and the reverse"}
        words |= {"value": value, "by": by, "each": each, "bound": bound}
        said = _REQUIREMENTS[constraint.kind].format(**words)
        has_several = len(chosen) > 1 and "{value}" in _REQUIREMENTS[constraint.kind]
        return f"For each X of {listing(map(str, chosen), 6)}: {said}" if has_several else said


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.12g}"


def _best_guess(epsilon: float, delta: float) -> float:
    """The most times in 100 that a guess between two equally likely neighbours is right."""
    return (
        math.ceil(1000 * min((1 + delta * math.exp(-epsilon)) / (1 + math.exp(-epsilon)), 1)) / 10
    )


def _amount(constraint: Constraint, figure: float) -> str:
    if constraint.kind not in _REQUIREMENTS:
        return f"{figure:g}"
    return f"{100 * figure:g}" + (" percentage points" if constraint.kind in _GAPS else "%")
