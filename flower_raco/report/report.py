"""The typed reports of training runs and queries, from which every output format is rendered."""

from typing import Annotated, Any, Self

from pydantic import Field, FiniteFloat, model_validator

from flower_raco import upgrade
from flower_raco.assessment.results import (
    Assessment,
    ConstraintResult,
    Drift,
    Estimated,
    MeanCost,
    ReportModel,
)
from flower_raco.core.spec.external import ExternalOutputs
from flower_raco.job.job import DescribeRun, QueryKind
from flower_raco.report.blanks import BlankShare
from flower_raco.report.costs import EarlierRun, Expense, require_cost
from flower_raco.report.guarantee import Guarantee

_Sigma = Annotated[FiniteFloat, Field(ge=0)]


class Dropout(ReportModel):
    """A site that dropped out of a run."""

    site: str
    """The site's name."""
    round: int
    """The round in which the coordinator stopped waiting for the site."""
    release: str
    """The name of the release (the set of noisy sums) that was being collected in that round."""


class TrialResult(ReportModel):
    """One model tried by `frontier` (a sweep of a bound) or `tune` (a search over settings).

    The results come from that model's own private evaluation.
    """

    label: str
    """The trial's bound or settings, as text."""
    chosen: bool
    """Whether this trial's model was kept as the run's final model."""
    accuracy: Estimated
    """The accuracy of the trial's model."""
    mean_cost: MeanCost | None = None
    """The mean cost of the trial's predictions, if the job has `[costs]`."""
    constraints: list[ConstraintResult]
    """The result for each of the trial's constraints."""
    score: float | None = None
    """The value by which a search over settings ranks. None in a sweep of a bound (`frontier`)."""

    @property
    def quality(self) -> Estimated:
        """The trial's mean cost if the job has costs, and otherwise its accuracy."""
        return self.mean_cost or self.accuracy


class Frontier(ReportModel):
    """Models trained under different bounds on one constraint, to show the cost in accuracy."""

    constraint: int
    """The number of the constraint whose bound varies, counting from 1."""
    points: list[TrialResult]
    """One trial for each bound."""

    @property
    def measure(self) -> str:
        """The name of the points' `quality`."""
        return "cost per record" if any(point.mean_cost for point in self.points) else "accuracy"

    @property
    def results(self) -> list[tuple[TrialResult, ConstraintResult]]:
        """Each bound's trial, paired with its result for the constraint whose bound varies."""
        return [(point, point.constraints[self.constraint - 1]) for point in self.points]


class Search(ReportModel):
    """The models tried by a private search over hyperparameters (`tune`)."""

    score: str
    """The name of the metric by which the search ranked its trials."""
    trials: list[TrialResult]
    """One trial for each combination of settings."""


class Digests(ReportModel):
    """The SHA-256 digests of a run's files, as `sha256sum` prints them."""

    job: str
    """The digest of job.toml."""
    model: str | None = None
    """The digest of model.safetensors. An external model has none."""


class ModelUnderValidation(ReportModel):
    """The fixed model that a validation measured."""

    run: EarlierRun | None
    """The run that trained the model, or None for an external model."""
    outputs: ExternalOutputs | None
    """The columns that held an external model's predictions or scores."""
    kind: str | None
    """The name of the external model's Python class, if the model was given as an object."""
    columns: list[str]
    """The columns that the predictions came from."""
    labelled: bool
    """Whether the labels were read."""

    @property
    def title(self) -> str:
        """The model's name within a sentence."""
        if self.run:
            return self.run.title
        return (
            f"a fitted {self.kind}" if self.kind else self.outputs.summary if self.outputs else ""
        )


class Report(Assessment, Guarantee):
    """The report.json of a training run or a validation: its guarantee, metrics and provenance."""

    private: bool
    title: str | None = None
    """The job's title."""
    purpose: str | None = None
    """What the job says that the model is for."""
    owner: str | None = None
    """Whom the job names as responsible for the model."""
    digests: Digests | None = None
    """The digests of the job and the model that this report describes."""
    start: EarlierRun | None = None
    """The earlier run whose model this run started from (a warm start), if there was one."""
    adapted: EarlierRun | None = None
    """The run that trained the shared model, if `adapt` refitted it to one site's records."""
    multipliers: dict[str, Annotated[float, Field(ge=0, le=1e12)]] = Field(default_factory=dict)
    """The final Lagrange multipliers that are above zero, keyed by the name of their inequality.

    A later run that starts from this one (a warm start) reuses them.
    """
    cost_matrix: list[list[float]] | None = None
    """The cost of each prediction (column) for each label (row), if the job has `[costs]`."""
    priced: bool
    """Whether training may have shifted the model's scores (log-odds) to meet a constraint."""
    stopped: bool = False
    """Whether the run was stopped early, so that its model had no private evaluation."""
    site_names: list[str]
    records_set_aside: Annotated[int, Field(ge=0, le=2**63)] | None = None
    """How many of the `records` were held out at random for evaluation, and so not trained on."""
    blanks: dict[str, BlankShare] = Field(default_factory=dict)
    """Each column's noisy share of missing values in training, if feature means were released."""
    feature_means: list[FiniteFloat] = Field(default_factory=list)
    """The noisy mean of each encoded feature in training, which reasons compare a row with."""
    feature_means_noise: _Sigma = 0.0
    """The standard deviation of the privacy noise in each of `feature_means`."""
    effect_noise: dict[str, list[list[_Sigma]]] = Field(default_factory=dict)
    """For each column, the standard deviation of the noise in its effects, as (outputs, values)."""
    held_out: Assessment | None = None
    """The private evaluation on the sites' separate test files, if the job asked for one."""
    left: list[Dropout] = Field(default_factory=list)
    """The sites that dropped out, in order."""
    strategy: str = "raco"
    """The name of the training strategy."""
    model: str = "linear"
    """The kind of model."""
    training: str
    """The run's id, under which each site's ledger (its account of privacy spent) charged it."""
    finished: str
    """When the run ended, in UTC and ISO 8601 format."""
    versions: dict[str, str]
    """The versions of Python and of the main packages."""
    frontier: Frontier | None = None
    """The models tried, if the run was a sweep of a constraint's bound (`frontier`)."""
    search: Search | None = None
    """The models tried, if the run was a search over settings (`tune`)."""
    by_site: dict[str, Assessment] = Field(default_factory=dict)
    """Each site's own figures, by the site's name, if the job has `federation.by_site`."""
    validated: ModelUnderValidation | None = None
    """The model that was measured, if the run was a validation and trained nothing."""
    drift: Drift | None = None
    """How the records differ from those of the training, in the validation of a run."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, given: Any) -> Any:
        return upgrade.report(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _has_a_cost(self) -> Self:
        require_cost(self.private, self.epsilon)
        return self

    @property
    def covered(self) -> str:
        return "this report" if self.validated else super().covered

    @property
    def earlier_runs(self) -> dict[str, EarlierRun]:
        if self.adapted:
            return {"The shared model comes from": self.adapted}
        if self.validated and self.validated.run:
            return {"The model comes from": self.validated.run}
        started = {"The training started from": self.start} if self.start else {}
        return super().earlier_runs | started

    def as_earlier_run(self, name: str | None, digest: str) -> EarlierRun:
        """Return the entry for this run in the report of a later run that builds on it.

        Args:
            name: The name of this run's folder, if it has one.
            digest: The digest of this run's model.
        """
        itself = Expense(
            kind="run",
            id=self.training,
            private=self.private,
            cost=self.own if self.private else None,
            mu_squared=self.mu_squared if self.private else None,
        )
        return EarlierRun(
            **self.model_dump(include={"training", "epsilon", "delta"}),
            run=name,
            digest=digest,
            private=self.private and all(each.private for each in self.earlier_runs.values()),
            conditional=self.conditional or bool(self.anchor),
            total=self.total,
            expenses=[itself, *self.earlier_expenses],
            priced=self.priced,
        )

    @property
    def spent(self) -> str:
        if not self.adapted:
            return super().spent
        return (
            f"NOT PRIVATE: this is {self.adapted.title}, fitted to one site's exact records. The "
            "model is for that site only, and outside the guarantee. Protect it as you protect "
            "those records."
        )

    @property
    def dropout_notes(self) -> list[str]:
        """Sentences on which sites dropped out, and whose records the constraints were judged on.

        The list is empty if no site dropped out.
        """

        def about(what: str, sites: list[str]) -> str:
            return f"{what} about the records of {len(sites)} of the sites: {', '.join(sites)}."

        when = ", ".join(f"{e.site} in round {e.round} ({e.release})" for e in self.left)
        notes = [f"Sites that left: {when}.", about("The verdicts are", self.checked_sites)]
        if self.held_out and self.held_out.checked_sites != self.checked_sites:
            notes.append(about("Held-out verdicts are", self.held_out.checked_sites))
        on_evaluation_split = {release.name for release in self.releases if release.set_aside}
        if any(dropout.release in on_evaluation_split for dropout in self.left):
            notes.append(
                "Estimates on the training records also include any site that did not leave until "
                "the model was being measured on the records set aside for evaluation."
            )
        return notes if self.left else []


class QueryReport(Guarantee):
    """The report.json of a query (a private analysis other than training, such as `describe`).

    It has the privacy guarantee, and says what produced the answer.
    """

    query: str
    """The query's name, such as "describe"."""
    title: str | None = None
    """The job's title."""
    purpose: str | None = None
    """The purpose that the job states."""
    owner: str | None = None
    """The owner that the job names."""
    training: str
    """The query's id, under which each site's ledger (its account of privacy spent) charged it."""
    finished: str
    """When the query ended, in UTC and ISO 8601 format."""
    versions: dict[str, str]
    """The versions of Python and of the main packages."""

    @property
    def covered(self) -> str:
        return "every file of this answer"

    def as_description(self, kind: QueryKind) -> DescribeRun:
        """Return the entry by which a job that builds on this query carries its cost.

        Args:
            kind: What the job takes from the query.
        """
        split = self.simulated_split
        return DescribeRun(
            id=self.training,
            epsilon=self.epsilon if self.private else None,
            delta=self.delta,
            person=self.person,
            split_by=split.column if split and split.conditions else None,
            kind=kind,
        )
