"""A run's privacy guarantee as typed data, with the sentences in which every output states it."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from flower_raco.assessment.results import Json, ReportModel
from flower_raco.core.base.errors import listing
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.privacy.accounting import MIN_NOISE_MULTIPLIER
from flower_raco.core.privacy.mechanisms import MAX_NOISE_MULTIPLIER
from flower_raco.core.privacy.plan import MAX_ROUNDS, MAX_SITES, Plan, Release, Trust
from flower_raco.core.spec.schema import SITE, Schema
from flower_raco.core.spec.weight import Weight
from flower_raco.core.statistics.registry import STATISTICS
from flower_raco.job.job import DescribeRun
from flower_raco.report.costs import AtSmallDelta, Cost, EarlierRun, Expense, Spent, count_by_kind
from flower_raco.report.pure import PureTerms
from flower_raco.report.simulated_split import SimulatedSplit
from flower_raco.report.weights import weights_caveat
from flower_raco.strategies.qop.published import ConditionalPlan

DRAFTED = (
    "The job's columns, bounds, categories, model and constraints are public knowledge. They were "
    'drafted from private data. Once a person has checked them, remove "drafted = true" from the '
    "job."
)
"""What a guarantee assumes while the job is marked as drafted (its schema was read from data)."""
_SITE_AS_UNIT = (
    "The unit of privacy is the site: its whole table is protected against an empty one, and no "
    "site counts for more than one, however many rows it has. That a site takes part, its column "
    "names and its max_rows are public. A person is covered as part of one site's table, so "
    "changing some of a table's rows counts as two steps: emptying it, and filling it again."
)
_SAME_SITES = (
    "Each site's rows were at one single site in each earlier run and query too. That is false if "
    "sites have merged since, or if a table was split at random again. The earlier cost is then "
    "higher than the one that is added here."
)
"""What a total assumes if the site is the unit. Neither names nor numbers of sites can show it."""
_NEIGHBOURS = {"add_or_remove": "adding or removing", "replace": "replacing"}
_MAX_NAMED = 6
"""The most earlier runs and data descriptions that a sentence names. report.json lists them all."""


class PartTerms(ReportModel):
    """One of the noisy sums that are released together, with its sensitivity and its noise."""

    statistic: str
    """The name of the statistic that is summed."""
    shape: list[int]
    """The shape of the sum."""
    sensitivity: float
    """The most that one person can change the sum, in the norm that the mechanism uses."""
    noise_scale: float
    """The scale of the noise that the guarantee relies on."""
    total_noise: float
    """The standard deviation of all the noise in the sum, once it is added up over the sites."""

    @property
    def title(self) -> str:
        """The statistic's name for display."""
        return STATISTICS[self.statistic].title


class ReleaseTerms(ReportModel):
    """One kind of release (a set of noisy sums), in enough detail to recompute epsilon.

    A mechanism may add keys of its own, as the Wishart mechanism does.
    """

    model_config = ConfigDict(extra="allow")

    name: str
    """The release's name in the plan."""
    count: int
    """How many times the plan makes the release."""
    mechanism: str
    """The name of the noise mechanism, such as "gaussian"."""
    sample_rate: float
    """The probability with which each person is sampled for one release."""
    noise_multiplier: float | None = None
    """The scale of the noise divided by the sensitivity. None for Wishart noise."""
    degrees_of_freedom: int = 0
    """The degrees of freedom of Wishart noise."""
    scale: float = 0.0
    """The scale of Wishart noise."""
    output_noise: float = 0.0
    """The standard deviation of Gaussian noise that is added to the fitted model itself.

    Only the published variant of quadratic objective perturbation (QOP) adds such noise.
    """
    records: str
    """The table that is summed: "training", or "held_out" for a site's separate test file."""
    set_aside: bool = False
    """Whether the release reads the random evaluation split, which training releases never read."""
    parts: list[PartTerms]
    """The release's sums."""

    @property
    def split(self) -> str:
        """The records that the release reads, in words, if some are held out for evaluation."""
        if self.records == "held_out":
            return "held-out table"
        return "evaluation split" if self.set_aside else "training split"

    @property
    def noise(self) -> str:
        """The amount of noise, in words."""
        if self.noise_multiplier is not None:
            return f"multiplier {self.noise_multiplier:.5g}"
        output = f", then Gaussian {self.output_noise:.4g}" if self.output_noise else ""
        return f"scale {self.scale:.5g}, {self.degrees_of_freedom} degrees of freedom{output}"


class Guarantee(ReportModel):
    """A run's privacy cost, whom it protects against whom, and everything that it releases."""

    format_version: int = FORMAT_VERSION
    """The version of the format of the run's files."""
    private: bool = True
    """Whether the guarantee holds at all: False if the noise was off, or a seed fixed it."""
    epsilon: Spent | None
    """The epsilon of this run's own releases, or None without noise.

    The report's sentences give `stated` instead, which adds the cost of earlier uses of the data.
    """
    delta: Spent
    """The delta of this run's own releases."""
    stored_total: Cost | None = Field(default=None, alias="total")
    """A copy of `total` that `completed` stores for other programs. This package never reads it."""
    at_small_delta: AtSmallDelta | None = None
    """The guarantee at a smaller delta, if delta is too large for the number of people."""
    pure: PureTerms | None = None
    """For a job with `delta = 0`, the terms of its folder `pure/`."""
    neighbours: Literal["add_or_remove", "replace"]
    """How neighbouring data sets differ: one record or person is added or removed, or replaced."""
    conditional: bool = False
    """Whether the guarantee holds only under the `conditions`."""
    conditions: list[str] = Field(default_factory=list)
    """Assumptions that the guarantee needs and that nothing has checked."""
    anchor: str | None = None
    """The folder of the anchor: an earlier model towards which this run's weights are pulled.

    Only quadratic objective perturbation (QOP) uses an anchor.
    """
    anchor_run: EarlierRun | None = None
    """The run in the folder `anchor`, if its cost is known."""
    descriptions: list[DescribeRun] = Field(default_factory=list)
    """The private data descriptions, made by `describe`, from which the job's bounds came."""
    trust: Trust
    """Who adds the noise: the sites jointly (secure), each site (local) or the coordinator."""
    colluders: int
    """How many sites may collude with the coordinator without weakening the guarantee."""
    person: str | None
    """The column that identifies a person, or None if each record is protected on its own."""
    weight: Weight | None = None
    """The column that weights the records, and its bound, if the job has `data.weight`."""
    sites: int
    """The number of sites."""
    site_names: list[str] = Field(default_factory=list)
    """The names of the sites, once they have enrolled in (agreed to join) the run."""
    supernodes: list[str] = Field(default_factory=list)
    """The sites on stock SuperNodes: Flower's own client, which runs the coordinator's code."""
    simulated_split: SimulatedSplit | None = None
    """How one table was split over simulated sites, unless that was purely at random."""
    min_sites: int | None = None
    """The fewest sites with which the run may continue, or None if no site may drop out."""
    set_aside: float | None = None
    """The probability with which each person was held out for evaluation. None without a split."""
    shows_sites: bool = False
    """Whether some total keeps each site's records apart, and so shows that site's statistics."""
    exchanges: int
    """The number of requests that go to all sites: one per round, and any to join the run."""
    releases: list[ReleaseTerms]
    """Every kind of release (set of noisy sums) that the run may make."""

    @property
    def covered(self) -> str:
        """The outputs that the guarantee covers, in words."""
        return (
            "every file of this folder"
            if self.is_pure
            else "the model, the history and this report"
        )

    @property
    def is_pure(self) -> bool:
        """Whether this is the guarantee of a run's folder `pure/`, with a delta of zero."""
        return self.pure is not None and not self.delta

    @property
    def onlookers(self) -> str:
        """Those against whom the total cost of several runs holds, in words."""
        if self.is_pure:
            return "anyone who sees only the runs' folders pure/"
        return "anyone whom none of the runs had to trust"

    @property
    def protects_sites(self) -> bool:
        """Whether the unit of privacy is a site's whole table."""
        return self.person == SITE

    @property
    def unit(self) -> str:
        """The unit of privacy: "person", "record" or "site's whole table"."""
        if self.protects_sites:
            return "site's whole table"
        return "person" if self.person else "record"

    @property
    def units(self) -> str:
        """The plural of `unit`."""
        if self.protects_sites:
            return "sites with rows"
        return "people" if self.person else "records"

    @property
    def earlier_runs(self) -> dict[str, EarlierRun]:
        """The earlier runs whose models this run used directly.

        Each key is the opening of the report's sentence on that run, such as "The anchor is".
        """
        return {"The anchor is": self.anchor_run} if self.anchor_run else {}

    @property
    def earlier_expenses(self) -> list[Expense]:
        """Every data description (from `describe`) and earlier run that this run builds on.

        Each appears once, with its privacy cost if that is known.
        """
        expenses = self._description_expenses
        for run in self.earlier_runs.values():
            expenses += run.all_expenses
        if self.anchor and not self.anchor_run:
            expenses.append(Expense(kind="anchor", id=self.anchor, private=True, cost=None))
        return list(dict.fromkeys(expenses))

    @property
    def _description_expenses(self) -> list[Expense]:
        """The privacy costs of the data descriptions (from `describe`) that the job lists.

        Each description appears once.
        """
        return list(dict.fromkeys(map(Expense.of_description, self.descriptions)))

    @property
    def own(self) -> Cost:
        """The privacy cost of this run's own releases. Only valid if `epsilon` is not None."""
        return Cost(**self.model_dump(include=set(Cost.model_fields)))

    @property
    def counted(self) -> list[Expense]:
        """The earlier runs and data descriptions whose privacy costs can be added to this run's."""
        if self.epsilon is None:
            return []
        own = self.own
        return [each for each in self.earlier_expenses if each.cost and each.cost.adds_to(own)]

    @property
    def uncounted(self) -> list[Expense]:
        """The earlier runs and data descriptions whose privacy costs cannot be added to this run's.

        They were not private, have no known cost, or define neighbouring data sets differently.
        """
        counted = set(self.counted)
        return [each for each in self.earlier_expenses if each not in counted]

    @property
    def may_omit_expenses(self) -> bool:
        """Whether the total privacy cost may be too low because it relies on an older report.

        Such a report gives only the summed cost of its runs, which leaves out data descriptions.
        """
        return any(each.kind == "chain" for each in self.counted)

    @property
    def stated(self) -> Cost:
        """The privacy cost that the report's sentences give: this run's, plus all in `counted`."""
        return self.own.plus([each.cost for each in self.counted if each.cost])

    @property
    def total(self) -> Cost | None:
        """The privacy cost to someone in this run and in everything that it builds on.

        It is None if this run is not private, or if an earlier cost cannot be added to this run's.
        """
        is_complete = self.private and self.epsilon is not None and not self.uncounted
        return self.stated if is_complete else None

    @property
    def mu_squared(self) -> float | None:
        """The run's Gaussian DP parameter mu^2: the sum of 1 / noise_multiplier^2 over releases.

        The training split and the evaluation split are summed separately, and the larger sum is
        returned. It is None unless every release is Gaussian and reads all records without
        sampling.
        """
        for release in self.releases:
            multiplier = release.noise_multiplier or 0.0
            is_gaussian = release.mechanism == "gaussian" and release.sample_rate == 1
            is_in_range = MIN_NOISE_MULTIPLIER <= multiplier <= MAX_NOISE_MULTIPLIER
            if not (is_gaussian and is_in_range and 1 <= release.count <= MAX_ROUNDS):
                return None
        totals = (
            sum(release.count / (release.noise_multiplier or 0.0) ** 2 for release in releases)
            for releases in self.releases_by_split.values()
        )
        return max(totals) or None

    @property
    def releases_by_split(self) -> dict[str, list[ReleaseTerms]]:
        """The releases that can include one person, under "training" and under any "evaluation".

        The second is present only if people are held out at random. Anyone may also be in a site's
        separate test file, so a release on that file is listed under both.
        """
        splits = {"training": [each for each in self.releases if not each.set_aside]}
        if any(each.set_aside for each in self.releases):
            splits["evaluation"] = [
                each for each in self.releases if each.set_aside or each.records == "held_out"
            ]
        return splits

    @property
    def had_enrolment(self) -> bool:
        """Whether sites joined the run and charged its cost to their privacy ledgers.

        No site does so for the published variant of quadratic objective perturbation (QOP).
        """
        return self.exchanges > 0

    @property
    def _serving_sites_share_noise(self) -> bool:
        """Whether a serving site relies on other sites to add part of its noise.

        A serving site runs its own copy of this package, rather than Flower's stock SuperNode.
        """
        shares_noise = self.trust == "secure" and self.sites - self.colluders > 1
        return shares_noise and len(self.supernodes) < self.sites

    @property
    def _has_too_many_supernodes(self) -> bool:
        """Whether the SuperNodes' keys could leave a serving site with less noise than planned.

        The coordinator can read a stock SuperNode's keys, so each counts as a colluding site. A
        serving site (one that runs its own copy of this package) refuses to join such a run, but
        finishes one whose privacy cost it has already charged to its ledger.
        """
        return self._serving_sites_share_noise and len(self.supernodes) > self.colluders

    def with_total(self) -> Self:
        """Return a copy with `stored_total` filled in."""
        return self.model_copy(update={"stored_total": self.total})

    def completed(self) -> Self:
        """Return a copy with `stored_total` filled in, and any further `conditions` added.

        Those are assumptions inherited from earlier runs, needed by a simulated split or by a total
        over sites as units, or needed because more sites ran on stock SuperNodes (whose keys the
        coordinator can read) than may collude.
        """
        update: Json = {}
        inherited = [each for run in self.earlier_runs.values() for each in run.conditions]
        columns = (each.split_by for each in self.descriptions if each.split_by)
        splits = [self.simulated_split, *(SimulatedSplit(column=c, alpha=None) for c in columns)]
        inherited += dict.fromkeys(each for split in splits if split for each in split.conditions)
        if self.protects_sites and any(split and split.conditions for split in splits):
            inherited.append("It is public that each of the simulated sites has rows.")
        if self.protects_sites and self.counted:
            inherited.append(_SAME_SITES)
        if self._has_too_many_supernodes:
            inherited.append(
                "The coordinator did not read the SuperNodes' keys. There are more SuperNodes than "
                "the job allows to collude, so the privacy of the serving sites' records depends "
                "on this too."
            )
        if inherited and self.epsilon is not None:
            update |= {"conditional": True, "conditions": [*self.conditions, *inherited]}
        return self.with_total().model_copy(update=update)

    # The remaining properties put the guarantee into words.

    @property
    def cost(self) -> str:
        """A phrase with the total epsilon and delta, and what that total includes and omits."""
        if self.epsilon is None:
            return "NOT PRIVATE: the noise is off"
        conditional = "CONDITIONAL " if self.conditional else ""
        text = f"{conditional}{self.stated.figures} for each {self.unit}"
        if self.counted:
            text += f", in total with {count_by_kind(self.counted)}"
        if self.uncounted:
            text += f", not counting {count_by_kind(self.uncounted)}"
        if self.may_omit_expenses:
            text += ", plus any description or anchor that the earlier reports do not list"
        return text

    @property
    def spent(self) -> str:
        """The headline sentence: the privacy spent, or why the run is not private."""
        if self.epsilon is None:
            return "NOT PRIVATE: the noise was off."
        if not self.private:
            return f"NOT PRIVATE: a seed fixed the noise. Without it, this job costs {self.cost}."
        return f"Privacy spent: {self.cost}."

    @property
    def assumptions(self) -> list[str]:
        """Paragraphs on what epsilon assumes, what it is made of, and what it omits."""
        conditions = () if self.epsilon is None else self.conditions
        assumed = [f"This conditional epsilon assumes: {each}" for each in conditions]
        notes = (
            _SITE_AS_UNIT * (self.protects_sites and self.epsilon is not None),
            self.supernode_note,
            self.delta_note,
            self.breakdown,
            weights_caveat(self.weight),
        )
        simulated = [self.simulated_split.note] if self.simulated_split else []
        return [*simulated, *self._pure_notes, *assumed, *filter(None, notes)]

    @property
    def _pure_notes(self) -> list[str]:
        """A paragraph on what has a delta of zero, if the job asked for that."""
        if not (self.pure and self.private and self.epsilon):
            return []
        total = "a conditional " * bool(self.conditional) + f"epsilon {self.stated.epsilon:g}"
        total += f", not counting {count_by_kind(self.uncounted)}," if self.uncounted else ""
        has_start = bool(self.earlier_runs)
        note = self.pure.note(self.epsilon, total, is_pure_folder=self.is_pure, has_start=has_start)
        return [note + " The coordinator also saw the exact sums." * (self.trust == "trusted")]

    @property
    def coverage_note(self) -> str:
        """A sentence on which outputs the guarantee covers, or "" if the run is not private."""
        if self.conditional and self.epsilon is not None:
            holds = "only if the conditions above hold, and nothing has checked them"
            return f"It is differential privacy {holds}."
        if not self.private:
            return ""
        sent = (
            ", and every bit that left a site"
            if self.trust != "trusted" and not self.is_pure
            else ""
        )
        whom = " for anyone who is in no uncounted run or description" if self.uncounted else ""
        return f"This is differential privacy{whom}, and it covers {self.covered}{sent}."

    @property
    def neighbours_phrase(self) -> str:
        """How two neighbouring data sets differ, in words."""
        if self.protects_sites:
            return "emptying one site's table"
        return f"{_NEIGHBOURS[self.neighbours]} one {self.unit} at one site"

    @property
    def trust_note(self) -> str:
        """Sentences on who must be trusted, and with what."""
        pure = (
            "Delta is 0 only for someone who sees no more than this folder, and so not for the "
            "coordinator or the sites. The rest of this paragraph is about the tiny delta of the "
            "noisy sums. "
        )
        return pure * self.is_pure + self._whom_the_sums_trust

    @property
    def _whom_the_sums_trust(self) -> str:
        if self.trust == "trusted":
            return (
                "The coordinator is trusted: it sees each site's exact sums and adds the noise. "
                "The guarantee holds against everyone else."
            )
        if self.trust == "local" or self.sites - self.colluders <= 1:
            return "Nobody is trusted: each site adds all of the noise before anything leaves it."
        return (
            f"Each of the {self.sites} sites adds a share of the noise and masks its reply, so "
            "that the coordinator sees only the noisy total. The guarantee holds against the "
            f"coordinator together with up to {self.colluders} of the sites; the others are "
            "trusted to add their share."
        )

    @property
    def supernode_note(self) -> str:
        """Sentences on the sites that ran Flower's stock SuperNode client, or "" if none did."""
        if not self.supernodes:
            return ""
        text = (
            "On a stock SuperNode, which runs the coordinator's code: "
            f"{listing(self.supernodes, MAX_SITES)}. There the coordinator's app can read the "
            "records and the keys, so the guarantee for those records depends on trusting the "
            "coordinator."
        )
        if self._serving_sites_share_noise and not self._has_too_many_supernodes:
            text += (
                " In the guarantee for the other sites, the SuperNodes count among the "
                f"{self.colluders} sites that may collude."
            )
        return text

    @property
    def dropout_rule_note(self) -> str:
        """Sentences on what happens if sites drop out, for a plan that sets `min_sites`."""
        return (
            f"The run may continue with as few as {self.min_sites} of the sites. Its spare rounds "
            "count towards epsilon whether or not they are used. Every total keeps all of its "
            "noise. Comparing the totals from before and after a site leaves reveals that site's "
            "own sums, protected by that noise."
        )

    @property
    def by_site_note(self) -> str:
        """Sentences on what the other parties learn of each site, for a plan that `shows_sites`."""
        shown = (
            "Some totals keep each site's records apart. So the coordinator, and anyone who reads "
            "the result, sees each site's own statistics, such as its size, its share of each "
            "label and how the model does there."
        )
        if not self.private:
            return shown
        if self.protects_sites:
            return (
                "Some totals keep each site's records apart. Each has the full noise, so each "
                "site's whole table keeps the guarantee."
            )
        return (
            f"{shown} Each has the full noise, so every {self.unit} keeps the guarantee, but the "
            "site itself is not hidden."
        )

    @property
    def split_note(self) -> str:
        """Sentences on the records held out for evaluation and how they affect epsilon, or "".

        The text is empty if the run has no evaluation split.
        """
        if not self.set_aside:
            return ""
        names = listing(repr(each.name) for each in self.releases if each.set_aside)
        whom = "its whole table" if self.protects_sites else f"each {self.unit}"
        text = (
            f"Each site puts {whom} in the evaluation split with probability "
            f"{100 * self.set_aside:g}%. The random choice is secret and lasts for the whole run, "
            f"and the model is evaluated on that split. The releases on it are: {names}. Every "
            "other release on the training table reads only the rest, the training split. No "
            f"{self.unit} is in both splits, so each split's releases are composed separately, and "
            "epsilon is the larger of the two results, not their sum."
        )
        if any(each.records == "held_out" for each in self.releases):
            text += (
                " The release on the held-out table counts towards both splits, since anyone may "
                "be in that table."
            )
        return text

    @property
    def small_delta_phrase(self) -> str:
        """A phrase with the epsilon at a smaller delta. `at_small_delta` must be set."""
        small = self.at_small_delta
        assert small
        epsilon, scope = small.total_epsilon, ""
        if self.counted and epsilon is None:
            epsilon, scope = small.epsilon, " in this run alone, to which the earlier costs add"
        elif self.counted:
            scope = " in total"
        amount = "no finite epsilon" if epsilon is None else f"epsilon {epsilon:g}"
        return f"{amount} at delta {small.delta:g}{scope}"

    @property
    def delta_note(self) -> str:
        """Sentences that warn if delta is too large for the number of people, and otherwise ""."""
        if not (self.at_small_delta and self.private):
            return ""
        return (
            f"Delta {self.stated.delta:g} is not below one over the number of {self.units} (about "
            f"{self.at_small_delta.people:,}), so it does not rule out that one of them is "
            f"exposed. The same noise has {self.small_delta_phrase}."
        )

    @property
    def breakdown(self) -> str:
        """Sentences on the earlier uses of data behind this run, and how their costs add up."""
        sentences = list(self._describe_expenses())
        if self.private and self.epsilon is not None:
            sentences += self._describe_total()
        return " ".join(sentences)

    def _describe_expenses(self) -> Iterator[str]:
        """Yield sentences that name each data description and earlier run, and its privacy cost."""
        described = self._description_expenses
        for each in described:
            taken = "clusters" if each.kind == "clustering" else "bounds"
            yield f"The job's {taken} came from {each.title}, which {each.cost_phrase}."
        for opening, run in self.earlier_runs.items():
            yield run.describe(opening)
            further = [
                f"{e.title} ({e.cost_phrase})" for e in run.expenses[1:] if e not in described
            ]
            if further:
                yield f"That run builds on: {listing(further, _MAX_NAMED)}."
        if self.anchor and not self.anchor_run:
            yield (
                f"The anchor, {self.anchor}, is taken to be public. If it was trained on these "
                "records, its own privacy cost must be added; if that training was not private, "
                "nothing is protected."
            )

    def _describe_total(self) -> Iterator[str]:
        """Yield sentences on which privacy costs the total epsilon includes, and which it omits."""
        described = set(self._description_expenses)
        if any(described.intersection(run.expenses) for run in self.earlier_runs.values()):
            yield "A description that both runs used is counted once."
        if self.counted:
            yield (
                f"This run itself costs {self.own.figures}. For anyone whose data are in all of "
                f"them, the costs add up to {self.stated.figures}. This holds against "
                f"{self.onlookers}."
            )
        for each in self.counted:
            if each.kind == "chain":
                yield (
                    f"The report of the run {each.id[:12]} does not list what it builds on. If it "
                    "used a description or an anchor that is not named here, that cost must be "
                    "added."
                )
        incomparable = [each.title for each in self.uncounted if each.private]
        if incomparable:
            yield (
                f"For anyone in {listing(incomparable, _MAX_NAMED)}, there is a further cost. It "
                "is not added up here, since it is not known or is for another unit of privacy."
            )
        exposed = [each.title for each in self.uncounted if not each.private]
        if exposed:
            yield f"No epsilon holds for anyone in {listing(exposed, _MAX_NAMED)}."


def guarantee_of(plan: Plan) -> Guarantee:
    """Return the guarantee of a plan before it runs, assuming that it uses all of its rounds.

    Args:
        plan: The releases (sets of noisy sums) that the run may make.
    """
    copied = {"epsilon", "delta", "trust", "colluders", "sites", "min_sites", "set_aside"}
    return Guarantee(
        **plan.model_dump(include=copied),
        **_condition_fields(plan.data) | ({"shows_sites": True} if plan.shows_sites else {}),
        neighbours="add_or_remove",
        person=plan.data.person,
        **plan.data.model_dump(include={"weight"}),
        exchanges=plan.rounds + 1,
        releases=[_release_terms(plan, release, count) for release, count in plan.releases],
    )


def conditional_guarantee(plan: ConditionalPlan) -> Guarantee:
    """Return the guarantee of quadratic objective perturbation (QOP) in its published variant.

    That algorithm's only release is the model itself.

    Args:
        plan: The published QOP's noise, and the conditions under which its proof holds.
    """
    noise = plan.calibration
    release = ReleaseTerms(
        name="model",
        count=1,
        mechanism="wishart",
        sample_rate=1.0,
        degrees_of_freedom=noise.columns,
        scale=noise.variance,
        dimension=noise.assumed.dimension,
        output_noise=noise.output_sigma,
        epsilons=list(noise.epsilons),
        deltas=list(noise.deltas),
        records="training",
        parts=[],
    )
    one_site: Json = {"trust": "local", "colluders": 0, "person": None, "sites": 1, "exchanges": 0}
    return Guarantee(
        epsilon=plan.epsilon,
        delta=plan.delta,
        **_condition_fields(plan.schema, plan.conditions) | one_site,
        format_version=FORMAT_VERSION,
        neighbours="replace",
        releases=[release],
    )


def schema_conditions(schema: Schema) -> list[str]:
    """Return what a guarantee must assume about a job's description of the data.

    Args:
        schema: The job's `[data]` section.
    """
    is_drafted = schema.drafted or any(each.drafted for each in schema.cluster_columns.values())
    conditions = [DRAFTED] if is_drafted else []
    if schema.from_other_models:
        conditions.append(
            f"The model behind {listing(map(repr, schema.from_other_models), _MAX_NAMED)} was not "
            "fitted on any of these records, and each record's output depends on that record "
            "alone. Otherwise one record could move every other's output."
        )
    return conditions


def _condition_fields(schema: Schema, others: Sequence[str] = ()) -> Json:
    """Return a guarantee's fields `conditional` and `conditions`, or {} if it assumes nothing."""
    conditions = [*others, *schema_conditions(schema)]
    return {"conditional": True, "conditions": conditions} if conditions else {}


def _release_terms(plan: Plan, release: Release, count: int) -> ReleaseTerms:
    """Describe, for the report, a release (a set of noisy sums) that is made `count` times."""
    parts = [
        PartTerms(
            statistic=statistic,
            shape=list(plan.shape(statistic)),
            sensitivity=plan.sensitivity(release, statistic),
            noise_scale=plan.scale(release, statistic),
            total_noise=plan.sigma(release, statistic),
        )
        for statistic in plan.spans(release)
    ]
    fields = release.model_dump(
        include={"name", "mechanism", "sample_rate", "records", "set_aside"}
    )
    return ReleaseTerms(**fields, **_noise_terms(plan, release), count=count, parts=parts)


def _noise_terms(plan: Plan, release: Release) -> dict[str, Any]:
    """Return the parameters of a release's noise, from which anyone can recompute epsilon."""
    if not release.wishart:
        return {"noise_multiplier": release.noise_multiplier}
    rows, columns = release.wishart
    scale = plan.scale(release, release.parts[0].statistic)
    return {"degrees_of_freedom": columns, "scale": scale**2, "dimension": rows}
