"""The Flower strategies that train a model: `RaCO`, `AdaptiveClipping`, `QOP` and their base."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from flower_raco.analyses.evaluation_counts import EvaluationResult
from flower_raco.analyses.evaluation_results import TrainingInfluence, assess_results
from flower_raco.analyses.purification import pure_run
from flower_raco.analyses.result import RunResult, array_record, step_metrics
from flower_raco.analyses.training import Training
from flower_raco.analysis import Analysis
from flower_raco.assessment.results import Json
from flower_raco.constraints.algebra import Inequalities
from flower_raco.constraints.base import Constraint
from flower_raco.coordinator.coordinator import Coordinator
from flower_raco.coordinator.schedule import RoundSchedule
from flower_raco.coordinator.waiting import PATIENCE_SECONDS, Waiting
from flower_raco.core.base.arrays import Arrays, Floats
from flower_raco.core.base.errors import PrivacyWarning, UserError
from flower_raco.core.gradients.decisions import decides_by_costs
from flower_raco.core.models.choice import MakeModel
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import LARGEST
from flower_raco.job.costs import Costs
from flower_raco.job.job import Job, JobSource, Privacy, as_job
from flower_raco.job.purity import Purity
from flower_raco.options import OnRound, Progress
from flower_raco.report.build import build_report
from flower_raco.report.explanation import explanation_fields, flat_columns_warning
from flower_raco.report.pure import PureTerms
from flower_raco.report.simulated_split import SimulatedSplit
from flower_raco.run.anchor import anchor_fields, anchor_of
from flower_raco.run.folder import RunFolder
from flower_raco.run.warm_start import RunSource, WarmStart, with_indicators
from flower_raco.strategies.base import Algorithm
from flower_raco.strategies.costs import with_moved_threshold
from flower_raco.strategies.descent.typical_row import typical_row
from flower_raco.strategies.qop.settings import PerturbationSettings

Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class PrivateStrategy(Coordinator[RunResult]):
    """A Flower strategy that trains a job with differential privacy.

    The arguments are the sections of a job file. To use a whole job instead, call `from_job`.

    Args:
        data: The `[data]` section: the label, and each column's public bounds or categories.
        privacy: The epsilon, delta and trust mode of the whole run.
        constraints: The bounds on the model's rates.
        costs: What each kind of mistake costs, as a `Costs` or a dict.
        model: A torch module, a function that returns one, or the `[model]` section.
        sites: The names of the sites to wait for, or their number.
        min_sites: The fewest sites with which the run continues. By default it needs all of them.
        held_out: Whether to also evaluate the model privately on each site's separate test file.
        by_site: Whether the report also has each site's own figures, which all parties then see.
        **settings: The keys of the `[strategy]` section.

    Raises:
        UserError: If the arguments do not make a valid job.
    """

    name: ClassVar[str] = ""
    """The `strategy.name` that this class's jobs must have. If it is empty, any job is accepted."""
    _initial_arrays: ArrayRecord | None = None

    def __init__(
        self,
        *,
        data: Schema | Mapping[str, Any],
        privacy: Privacy,
        constraints: Iterable[Constraint] = (),
        costs: Costs | Mapping[str, Any] | None = None,
        model: MakeModel | Mapping[str, Any] | None = None,
        sites: Sequence[str] | int | None = None,
        min_sites: int | None = None,
        held_out: bool = False,
        by_site: bool = False,
        **settings: Any,
    ) -> None:
        federation = {"sites": sites, "min_sites": min_sites, "held_out": held_out}
        tables = {
            "data": data,
            "privacy": privacy,
            "constraints": tuple(constraints),
            "costs": costs,
            "federation": federation | {"by_site": by_site},
            "model": {} if model is None else model,
            "strategy": {"name": self.name, **settings},
        }
        self.job = self._require_own_strategy(Job.checked(tables, type(self).__name__))

    @classmethod
    def from_job(cls, job: JobSource) -> Self:
        """Return the strategy that trains a job.

        Args:
            job: A `Job`, the path of a job file, or a dict with the sections of a job file.

        Raises:
            UserError: If the job is invalid, or its `strategy.name` belongs to another class.
        """
        strategy = cls.__new__(cls)
        strategy.job = cls._require_own_strategy(as_job(job))
        return strategy

    @classmethod
    def _require_own_strategy(cls, job: Job) -> Job:
        """Return the job, after checking that it names this class's strategy."""
        if cls.name and job.strategy.name != cls.name:
            raise UserError(f"the job's strategy is {job.strategy.name!r}, not {cls.name!r}")
        return job

    def start_from(self, source: RunSource) -> WarmStart:
        """Make `start()` begin from an earlier run's weights and constraint penalties.

        Every site is sent those weights, so a `PrivacyWarning` is given if that run is not private.

        Args:
            source: The earlier run, or its folder.

        Returns:
            The warm start.

        Raises:
            UserError: If the run's features, classes or model differ from the job's, or the
                strategy is QOP, which takes an `anchor` instead.
        """
        if isinstance(self.job.strategy, PerturbationSettings):
            raise UserError("qop takes no warm start; set strategy.anchor to that run's folder")
        self._start = WarmStart.of(source)
        self._start.require_fit(self.job)
        costs, earlier = self.job.data.costs, self._start.run.job.data.costs
        if self.job.needs_start and costs != earlier and decides_by_costs(costs or earlier):
            raise UserError(
                "with more than two classes, churn from an earlier run needs that run's costs; "
                "keep them, or store its predictions in a column and name that as `column`"
            )
        if not self._start.origin.private:
            message = (
                f"{self._start.origin.title} is not private, and every site is sent its weights"
            )
            warnings.warn(message, PrivacyWarning, stacklevel=2)
        return self._start

    def algorithm(
        self, plan: Plan, constraints: Sequence[Inequalities], initial: Floats
    ) -> Algorithm:
        """Return the training algorithm that the job's settings name, before its first round.

        Args:
            plan: The run's plan.
            constraints: The job's constraints, as inequalities in array form.
            initial: The parameters to start from.
        """
        settings = self.job.strategy
        return settings.algorithm(settings, plan, constraints, initial, self._model.layout(initial))

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Evaluate | None = None,
        *,
        out: str | PathLike[str] | RunFolder | None = None,
        resume: bool = False,
        sites: Sequence[str] | int = (),
        seed: int | None = None,
        progress: Progress | None = None,
        on_round: OnRound | None = None,
        patience: float | None = PATIENCE_SECONDS,
        on_wait: Callable[[str], None] | None = None,
    ) -> RunResult:
        """Train on the sites that are connected to a Flower grid, at the cost of the job's epsilon.

        Args:
            grid: The grid that Flower passes to the ServerApp.
            initial_arrays: The weights to start from. Every site is sent them.
            num_rounds: Must be None, since the plan fixes the rounds. Set `steps` instead.
            timeout: The longest wait for the sites' replies to one request, in seconds.
            train_config: Must be None or empty, since the plan fixes what the sites are sent.
            evaluate_config: Must be None or empty, for the same reason.
            evaluate_fn: Called on the server, before the first round and after each one, with the
                number of finished rounds and the current weights. It may return metrics.
            out: A folder for each round's checkpoint, and for the finished run.
            resume: Continue the stopped run in `out`, at no extra privacy cost.
            sites: The names of the sites to invite or their number, in place of the job's.
            seed: For simulations, fixes only the noise that the server adds. A run with a seed is
                not private.
            progress: Called with the numbers of finished rounds and of all rounds.
            on_round: Called with a round's number and its released estimates, after each training
                step and after the private evaluation. The result keeps the same metric records.
            patience: If `min_sites` is set, drop a site that declines a round or is this many
                seconds late. With None, no site is ever dropped.
            on_wait: Called repeatedly with a description of the sites that have not answered.

        Returns:
            A `Run` that is also Flower's `Result`. Its `arrays` are the trained weights, and its
            `evaluate_metrics_serverapp` holds what `evaluate_fn` returned.

        Raises:
            UserError: If an argument is invalid, or a site that is needed declines or stays silent.
        """
        if num_rounds is not None or train_config or evaluate_config:
            raise UserError(
                "num_rounds, train_config and evaluate_config cannot be used, because the privacy "
                "plan fixes the rounds and the messages; set the strategy's `steps` instead"
            )
        self._initial_arrays, evaluations = initial_arrays, {}

        def on_progress(done: int, rounds: int) -> None:
            if progress:
                progress(done, rounds)
            if not evaluate_fn:
                return
            metrics = evaluate_fn(done, self._latest_arrays or self._arrays())
            if metrics is not None:
                evaluations[done] = metrics

        waiting = Waiting(timeout, patience, on_wait)
        with RunFolder.claimed(out, resume) if out or resume else nullcontext() as folder:
            result = self.run(grid, waiting, folder, sites, seed, on_progress, on_round)
        result.evaluate_metrics_serverapp = evaluations
        return result

    def _prepare(self) -> None:
        super()._prepare()
        if self.job.needs_start and not self._start:
            raise UserError("churn needs a `column`, or an earlier run to start from (--from)")
        is_pure = self._start.run.typed_report.is_pure if self._start else not self._initial_arrays
        if not (self.job.privacy.delta or is_pure):
            raise UserError(
                "with privacy.delta = 0, start from an earlier run's folder pure/, or from nothing"
            )
        self._initial = self._initial_parameters(self._initial_arrays)
        self._anchor = {} if self._initial_arrays else anchor_fields(self.job)
        if np.abs(self._initial).max() > LARGEST**0.5 and (self._initial_arrays or self._start):
            raise UserError("the initial weights are too large to train from")

    def _initial_parameters(self, arrays: ArrayRecord | None) -> Floats:
        """Return the parameters from which training starts.

        They come from the warm start or from `arrays`, if either is given. Otherwise they are those
        of QOP's anchor (the model that its fit is shrunk towards), or of a newly initialised model.
        """
        if self._start and arrays:
            raise UserError("give either initial_arrays or a run to start from, not both")
        if self._start:
            return self._start.parameters(self._model, self.job.data)
        if not arrays:
            is_anchored = isinstance(self.job.strategy, PerturbationSettings)
            return anchor_of(self.job) if is_anchored else self._model.initial()
        state = {name: array.numpy() for name, array in arrays.items()}
        if not self.job.model.family.is_user_code:
            state = with_indicators(state, self.job.data)
        return self._model.adopt(state, "initial_arrays")

    def _analysis(self, schedule: RoundSchedule) -> Analysis:
        if not self.job.privacy.delta:  # A resumed run's plan may be another version's.
            Purity.of(self.job).require_enough_noise(tuple(schedule.plan.releases))
        constraints = self.job.inequalities(schedule.sites, label_apart=schedule.plan.label_apart)
        initial, warm_start, costs = self._initial, None, self.job.data.costs
        if self._start:
            warm_start, earlier = self._start.warm_start(self.job), self._start.run.job.data.costs
            if earlier != costs:
                initial = with_moved_threshold(initial, self._model.biases, earlier, costs)
                warm_start = warm_start._replace(has_other_bounds=True)
        algorithm = self.algorithm(schedule.plan, constraints, initial)
        algorithm.warm_start = warm_start
        self._training = Training(schedule, algorithm, is_rounded=not self.job.privacy.delta)
        return self._training

    def _arrays(self) -> ArrayRecord:
        return array_record(self._model.state(self._training.algorithm.model))

    def _note_split(self, split: SimulatedSplit | None) -> None:
        if split and split.conditions and not self.job.privacy.delta:
            raise UserError(
                "with privacy.delta = 0, the sites must be public, and a split by a column reads "
                "them from the rows; give each site a table of its own"
            )
        super()._note_split(split)

    def _round_metrics(self, round_number: int) -> MetricRecord | None:
        algorithm = self._training.algorithm
        latest = dict(zip(algorithm.columns, algorithm.history[-1:].ravel().tolist(), strict=False))
        return (step_metrics(latest) or None) if latest.get("round") == round_number else None

    def _final_metrics(self, outcome: RunResult) -> MetricRecord | None:
        return next(iter(outcome.evaluate_metrics_clientapp.values()), None)

    def _outcome(self) -> RunResult:
        algorithm = self._training.algorithm
        history = pd.DataFrame(algorithm.history, columns=algorithm.columns)
        fields: Json = {"multipliers": algorithm.named_multipliers}
        fields |= self._explained(algorithm.explanation())
        if self._origin:
            fields["start"] = self._origin.model_copy(update={"share": algorithm.new_data_weight})
        # By the time of resuming, the anchor's folder may hold another run, with another cost.
        if algorithm.starts_from_anchor(self._initial):
            fields |= self._anchor
        if not self.job.privacy.delta:
            fields["pure"] = PureTerms.of(Purity.of(self.job))
        run = self._run_of(self.job, self._training.finished_model, history, **fields)
        run._earlier = self._model.state(self._initial) if self.job.needs_start else None
        if not self.job.privacy.delta:
            run.pure = pure_run(run, Randomness.for_use(self._seed, "mixing"))
        return run

    def _explained(self, known: Arrays) -> Json:
        """Return the report's fields for reasons and bands, from an algorithm's `explanation`."""
        schema, measured = self.job.data, self._training.evaluation.feature_means()
        if not self.job.model.family.has_coefficients:
            return {}
        if measured and "means" not in known:
            known = known | {"means": typical_row(schema, *measured).mean(schema)}
        if measured:
            known = known | {"means_noise": np.asarray(measured[1])}
        earlier = self._start.run.typed_report.effect_noise if self._start else None
        return explanation_fields(schema, known, earlier, self._training.algorithm.new_data_weight)

    def _run_of(
        self,
        job: Job,
        model: Floats,
        history: pd.DataFrame,
        own: EvaluationResult | None = None,
        **fields: Any,
    ) -> RunResult:
        """Put a finished model and its report together.

        Args:
            job: The model's job. In a sweep of a bound or a search, each model (trial) has its own.
            model: The trained parameters.
            history: One row for each training step.
            own: A trial's own evaluation, which is used if the plan has no final one.
            **fields: Further fields of the report.
        """
        summary, history = self._run_summary, history.astype({"round": int})
        evaluation, influence = self._training.evaluation, _influence(job, history, fields)
        if evaluation.results():
            findings = evaluation.assessment(job, influence)
        elif own:
            results = {"training": own}
            findings = assess_results(job, summary.plan, summary.sites, results, influence)
        else:
            findings = self._training.algorithm.findings().given
        state, blanks = self._model.state(model), evaluation.blanks()
        if blanks:
            fields["blanks"] = blanks
        if flat := flat_columns_warning(job.data, model):
            fields["warnings"] = [*(findings | fields).get("warnings", []), flat]
        report = build_report(job, state, summary, findings | fields)
        return RunResult(job, state, report.as_json(), history)


def _influence(job: Job, history: pd.DataFrame, fields: Json) -> TrainingInfluence:
    """Return how the constraints acted on a model, from its history and its report's `fields`."""
    multipliers = history.filter(like="multiplier_")
    # Each point of a frontier starts from the last one's model.
    is_inherited = "frontier" in fields or ("start" in fields and fields["start"].priced)
    numbers = range(len(job.constraints))
    return TrainingInfluence(
        was_penalised=is_inherited or bool((multipliers > 0).any(axis=None)),
        active=[at for at in numbers if multipliers[f"multiplier_{at + 1}"].iloc[-1] > 0],
        multipliers=fields.get("multipliers", ()),
    )


class RaCO(PrivateStrategy):
    """A Flower strategy for differentially private training under rate constraints.

    Without constraints it is DP-SGD. Call `start` in a ServerApp to train. To build the strategy
    from a job file, use `from_job`.

    Args:
        data: The `[data]` section: the label, and each column's public bounds or categories.
        privacy: The epsilon, delta and trust mode of the whole run.
        constraints: The bounds that the model is trained to meet, such as `DemographicParity`.
        costs: What each kind of mistake costs, as a `Costs` or a dict.
        model: A torch module, a function that returns one, or the `[model]` section. The default is
            a linear model.
        sites: The names of the sites to wait for, or their number.
        min_sites: The fewest sites with which the run continues. By default it needs all of them.
        held_out: Whether to also evaluate the model privately on each site's separate test file.
        by_site: Whether the report also has each site's own figures, which all parties then see.
        **settings: The keys of the `[strategy]` section, such as `steps` and `learning_rate`.

    Raises:
        UserError: If the arguments do not make a valid job.

    Examples:
        >>> from flwr.serverapp import ServerApp
        >>> from flower_raco import DemographicParity, Privacy, RaCO
        >>> columns = {"age": {"min": 17, "max": 90}, "sex": {"categories": ["Female", "Male"]}}
        >>> strategy = RaCO(
        ...     data={"label": "income", "classes": ["<=50K", ">50K"], "columns": columns},
        ...     privacy=Privacy(1.0, 1e-5),
        ...     constraints=[DemographicParity(by="sex", bound=0.05)],
        ...     sites=3,
        ... )
        >>> app = ServerApp()
        >>> @app.main()
        ... def main(grid, context):
        ...     print(strategy.start(grid, out="run"))
    """

    name = "raco"


class AdaptiveClipping(PrivateStrategy):
    """A Flower strategy for DP-SGD whose clipping norm adapts, but never falls below a floor.

    Most gradients shrink during training. Without the floor, the norm would follow them, until a
    rare class's larger gradients had almost no influence. Call `start` in a ServerApp to train.

    Args:
        data: The `[data]` section: the label, and each column's public bounds or categories.
        privacy: The epsilon, delta and trust mode of the whole run.
        constraints: Bounds to measure and report. Only `RaCO` trains to meet them.
        costs: What each kind of mistake costs, as a `Costs` or a dict.
        model: A torch module, a function that returns one, or the `[model]` section. The default is
            a linear model.
        sites: The names of the sites to wait for, or their number.
        min_sites: The fewest sites with which the run continues. By default it needs all of them.
        held_out: Whether to also evaluate the model privately on each site's separate test file.
        by_site: Whether the report also has each site's own figures, which all parties then see.
        **settings: The keys of the `[strategy]` section, such as `steps` and `clip_floor`.

    Raises:
        UserError: If the arguments do not make a valid job.

    Examples:
        >>> from flower_raco import AdaptiveClipping, Privacy
        >>> columns = {"age": {"min": 17, "max": 90}}
        >>> strategy = AdaptiveClipping(
        ...     data={"label": "plan", "classes": ["free", "basic", "pro"], "columns": columns},
        ...     privacy=Privacy(1.0, 1e-5),
        ...     sites=["north", "south"],
        ...     steps=40,
        ... )
        >>> strategy.job.strategy.name, strategy.job.strategy.steps
        ('adaptive-clipping', 40)
    """

    name = "adaptive-clipping"


class QOP(PrivateStrategy):
    """A Flower strategy for quadratic objective perturbation, which takes no training steps.

    It fits a regression or a two-class model from a single round of noisy sums, and evaluates it on
    people who were held out at random. Call `start` in a ServerApp to train. Any `initial_arrays`
    given there are the *anchor*: the weights from which the model moves only as far as those sums
    support.

    Args:
        data: The `[data]` section, with a `range` for a regression or with two `classes`.
        privacy: The epsilon, delta and trust mode of the whole run.
        constraints: Must be empty.
        costs: Must be None.
        model: The `[model]` section of a linear model, which is the default, or of an additive one.
        sites: The names of the sites to wait for, or their number.
        min_sites: Ignored with a warning, since QOP waits for every site.
        held_out: Must be False.
        by_site: Must be False.
        **settings: The keys of the `[strategy]` section, such as `anchor`, an earlier run's folder.

    Raises:
        UserError: If the arguments do not make a valid job.

    Examples:
        >>> from flower_raco import QOP, Privacy
        >>> columns = {"age": {"min": 17, "max": 90}}
        >>> strategy = QOP(
        ...     data={"label": "hours", "range": [0, 100], "columns": columns},
        ...     privacy=Privacy(1.0, 1e-5),
        ...     sites=3,
        ... )
        >>> strategy.job.strategy.name
        'qop'
    """

    name = "qop"


def strategy_for(job: Job) -> PrivateStrategy:
    """Return the Flower strategy that trains a job.

    The job decides how it trains. The class that is chosen only changes the name in the logs.

    Args:
        job: A job with any registered strategy.
    """
    named = {kind.name: kind for kind in (RaCO, AdaptiveClipping, QOP)}
    return named.get(job.strategy.name, PrivateStrategy).from_job(job)
