"""A plan's guarantee as typed data, with the sentences in which every view states it."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, Self

from pydantic import ConfigDict, Field

from flower_raco.assessment.results import Json, Reported
from flower_raco.core.base.errors import listing
from flower_raco.core.base.settings import FORMAT_VERSION
from flower_raco.core.privacy.accounting import MIN_NOISE_MULTIPLIER
from flower_raco.core.privacy.mechanisms import MAX_NOISE_MULTIPLIER
from flower_raco.core.privacy.plan import MAX_ROUNDS, MAX_SITES, Plan, Release, Trust
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.registry import STATISTICS
from flower_raco.job.job import Described
from flower_raco.report.costs import AtSmallDelta, Cost, EarlierRun, Expense, Spent, distinct, tally
from flower_raco.strategies.qop.published import ConditionalPlan

DRAFTED = (
    "The job's bounds, categories and classes are public knowledge. They were drafted from private "
    'data. Once a person has checked them, take "drafted = true" out of the job.'
)
_NEIGHBOURS = {"add_or_remove": "adding or removing", "replace": "replacing"}
_MOST_NAMED = 6
"""The most runs and descriptions that one sentence names. report.json lists them all."""


class PartTerms(Reported):
    """One of a release's sums, and its noise."""

    statistic: str
    shape: list[int]
    sensitivity: float
    noise_scale: float
    total_noise: float

    @property
    def title(self) -> str:
        return STATISTICS[self.statistic].title


class ReleaseTerms(Reported):
    """One kind of release, in enough detail for anyone to recompute epsilon.

    A mechanism may add keys of its own, as Wishart noise does.
    """

    model_config = ConfigDict(extra="allow")

    name: str
    count: int
    mechanism: str
    sample_rate: float
    noise_multiplier: float | None = None
    degrees_of_freedom: int = 0
    scale: float = 0.0
    output_noise: float = 0.0
    records: str
    set_aside: bool = False
    """Whether it sums over the people who are set aside, whom no other training release touches."""
    parts: list[PartTerms]

    @property
    def people(self) -> str:
        """Whom it sums over, in the words for a plan that sets people aside."""
        if self.records == "held_out":
            return "held-out table"
        return "those set aside" if self.set_aside else "the rest"

    @property
    def noise(self) -> str:
        if self.noise_multiplier is not None:
            return f"multiplier {self.noise_multiplier:.5g}"
        output = f", then Gaussian {self.output_noise:.4g}" if self.output_noise else ""
        return f"scale {self.scale:.5g}, {self.degrees_of_freedom} degrees of freedom{output}"


class Guarantee(Reported):
    """What a plan costs, whom it protects against whom, and all that it releases."""

    format_version: int = FORMAT_VERSION
    private: bool = True
    """Whether the guarantee holds at all: False if the noise was off, or a seed fixed it."""
    epsilon: Spent | None
    """The cost of this run's own releases. The sentences below state the total instead."""
    delta: Spent
    stored_total: Cost | None = Field(default=None, alias="total")
    """`total`, as `completed` writes it to report.json for programs. No view reads it."""
    at_small_delta: AtSmallDelta | None = None
    neighbours: Literal["add_or_remove", "replace"]
    """How neighbouring data sets differ: one record or person is added or removed, or replaced."""
    conditional: bool = False
    conditions: list[str] = Field(default_factory=list)
    anchor: str | None = None
    anchor_run: EarlierRun | None = None
    """The run in the folder `anchor`."""
    descriptions: list[Described] = Field(default_factory=list)
    trust: Trust
    colluders: int
    person: str | None
    sites: int
    site_names: list[str] = Field(default_factory=list)
    supernodes: list[str] = Field(default_factory=list)
    """The sites that ran on stock SuperNodes."""
    min_sites: int | None = None
    set_aside: float | None = None
    """The chance with which each person was set aside, to judge the model and not to fit it."""
    exchanges: int
    releases: list[ReleaseTerms]

    covered: ClassVar[str] = "the model, the history and this report"

    @property
    def unit(self) -> str:
        return "person" if self.person else "record"

    @property
    def difference(self) -> str:
        """The neighbouring relation, in words."""
        return f"{_NEIGHBOURS[self.neighbours]} one {self.unit} at one site"

    @property
    def origins(self) -> dict[str, EarlierRun]:
        """The earlier runs that this one used directly, by the words that introduce each."""
        return {"The anchor is": self.anchor_run} if self.anchor_run else {}

    @property
    def behind(self) -> list[Expense]:
        """Every description and earlier run on which this one depends, each once."""
        expenses = [Expense.of_description(each) for each in self.descriptions]
        for origin in self.origins.values():
            expenses += origin.all_expenses
        if self.anchor and not self.anchor_run:
            expenses.append(Expense(kind="anchor", id=self.anchor, private=True, cost=None))
        return distinct(expenses)

    @property
    def own(self) -> Cost:
        """The cost of this run's own releases, which must have noise."""
        return Cost(**self.model_dump(include=set(Cost.model_fields)))

    @property
    def counted(self) -> list[Expense]:
        """The expenses behind this run whose costs add to its own."""
        if self.epsilon is None:
            return []
        own = self.own
        return [each for each in self.behind if each.cost and each.cost.adds_to(own)]

    @property
    def uncounted(self) -> list[Expense]:
        """The expenses that were not private, protect another unit, or have no known cost."""
        counted = set(self.counted)
        return [each for each in self.behind if each not in counted]

    @property
    def may_omit_expenses(self) -> bool:
        """Whether a chain of runs is counted by a stored sum, which left descriptions out."""
        return any(each.kind == "chain" for each in self.counted)

    @property
    def stated(self) -> Cost:
        """The figure that every sentence uses: this run's cost and all that adds to it."""
        return self.own.plus([each.cost for each in self.counted if each.cost])

    @property
    def total(self) -> Cost | None:
        """The cost to someone who is in this run and in all behind it, if one figure covers it."""
        is_whole = self.private and self.epsilon is not None and not self.uncounted
        return self.stated if is_whole else None

    @property
    def mu_squared(self) -> float | None:
        """The dearer side's total 1 / noise_multiplier^2, if all are unsampled Gaussians."""
        aside = rest = 0.0
        for release in self.releases:
            multiplier = release.noise_multiplier or 0.0
            is_plain = release.mechanism == "gaussian" and release.sample_rate == 1
            is_possible = MIN_NOISE_MULTIPLIER <= multiplier <= MAX_NOISE_MULTIPLIER
            if not (is_plain and is_possible and 1 <= release.count <= MAX_ROUNDS):
                return None
            if release.set_aside or release.records == "held_out":
                aside += release.count / multiplier**2
            if not release.set_aside:
                rest += release.count / multiplier**2
        return max(aside, rest) or None

    def completed(self) -> Self:
        """A copy with the total, and with the conditions that earlier runs or SuperNodes bring."""
        update: Json = {"stored_total": self.total}
        inherited = [each for origin in self.origins.values() for each in origin.conditions]
        if self._has_too_many_supernodes:
            inherited.append(
                "The coordinator did not read the SuperNodes' keys. They are more than the job "
                "allows to collude, so the serving sites' records depend on that too."
            )
        if inherited and self.epsilon is not None:
            update |= {"conditional": True, "conditions": [*self.conditions, *inherited]}
        return self.model_copy(update=update)

    @property
    def cost(self) -> str:
        if self.epsilon is None:
            return "NOT PRIVATE: the noise is off"
        conditional = "CONDITIONAL " if self.conditional else ""
        said = f"{conditional}{self.stated.figures} for each {self.unit}"
        if self.counted:
            said += f", in total with {tally(self.counted)}"
        if self.uncounted:
            said += f", not counting {tally(self.uncounted)}"
        if self.may_omit_expenses:
            said += ", plus any description or anchor that the earlier reports do not list"
        return said

    @property
    def spent(self) -> str:
        if self.epsilon is None:
            return "NOT PRIVATE: the noise was off."
        if not self.private:
            return f"NOT PRIVATE: a seed fixed the noise. Without it, this job costs {self.cost}."
        return f"Privacy spent: {self.cost}."

    @property
    def assumptions(self) -> list[str]:
        """What must be true for epsilon to hold, what it is made of, and what it omits."""
        assumed = [f"This conditional epsilon assumes: {each}" for each in self.conditions]
        return [*assumed, *filter(None, [self.exposure, self.large_delta, self.breakdown])]

    @property
    def exposure(self) -> str:
        """The sentences on the sites that ran on stock SuperNodes, if any did."""
        if not self.supernodes:
            return ""
        said = (
            f"On a stock SuperNode, and so not serving: {listing(self.supernodes, MAX_SITES)}. "
            "There the coordinator's app can read the records and the keys, so the guarantee for "
            "those records rests on the coordinator."
        )
        if self._serving_sites_share_noise and not self._has_too_many_supernodes:
            said += (
                f" For the serving sites, they count among the {self.colluders} sites that may "
                "collude."
            )
        return said

    @property
    def _serving_sites_share_noise(self) -> bool:
        shares_noise = self.trust == "secure" and self.sites - self.colluders > 1
        return shares_noise and len(self.supernodes) < self.sites

    @property
    def _has_too_many_supernodes(self) -> bool:
        """Whether their keys could take a total's noise below the plan's at a serving site.

        A serving site declines such a roster, but finishes one for which it has paid already.
        """
        return self._serving_sites_share_noise and len(self.supernodes) > self.colluders

    @property
    def breakdown(self) -> str:
        """The sentences on what is behind this run, and on how the total comes about."""
        sentences = list(self._named())
        if self.private and self.epsilon is not None:
            sentences += self._added_up()
        return " ".join(sentences)

    def _named(self) -> Iterator[str]:
        described = distinct([Expense.of_description(each) for each in self.descriptions])
        for each in described:
            yield f"The job's bounds came from {each.title}, which {each.outcome}."
        for opening, origin in self.origins.items():
            yield origin.told(opening)
            further = [each for each in origin.expenses[1:] if each not in described]
            if further:
                named = (f"{each.title} ({each.outcome})" for each in further)
                yield f"Further back: {listing(named, _MOST_NAMED)}."
        if self.anchor and not self.anchor_run:
            yield (
                f"The anchor, {self.anchor}, is taken to be public. If it was trained on these "
                "records, its own privacy cost comes on top, and without one nothing is protected."
            )

    def _added_up(self) -> Iterator[str]:
        described = {Expense.of_description(each) for each in self.descriptions}
        if any(described.intersection(origin.expenses) for origin in self.origins.values()):
            yield "A description that both used counts once."
        if self.counted:
            yield (
                f"This run itself costs {self.own.figures}. For anyone who is in each of them, the "
                f"costs add up to {self.stated.figures}. That holds against those whom none of "
                "the runs trusted."
            )
        for each in self.counted:
            if each.kind == "chain":
                yield (
                    f"No list was saved of what is behind the training {each.id[:12]}. If it used "
                    "a description or an anchor that is not named here, that comes on top."
                )
        other_kinds = [each.title for each in self.uncounted if each.private]
        if other_kinds:
            yield (
                f"For anyone in {listing(other_kinds, _MOST_NAMED)}, more comes on top. It is not "
                "added up here, since it is not known or protects another unit."
            )
        exposed = [each.title for each in self.uncounted if not each.private]
        if exposed:
            yield f"No epsilon holds for anyone in {listing(exposed, _MOST_NAMED)}."

    @property
    def restated(self) -> str:
        """The cost that `at_small_delta` gives, in words."""
        small = self.at_small_delta
        assert small
        epsilon, scope = small.total_epsilon, ""
        if self.counted and epsilon is None:
            epsilon, scope = small.epsilon, " in this run alone, and what is behind it comes on top"
        elif self.counted:
            scope = " in total"
        figure = "no finite epsilon" if epsilon is None else f"epsilon {epsilon:g}"
        return f"{figure} at delta {small.delta:g}{scope}"

    @property
    def large_delta(self) -> str:
        """The sentences that restate epsilon, if delta is too large for the number of people."""
        if not (self.at_small_delta and self.private):
            return ""
        people = "people" if self.person else "records"
        return (
            f"Delta {self.stated.delta:g} is not below one over the number of {people} (about "
            f"{self.at_small_delta.people:,}), so it does not rule out that one of them is "
            f"exposed. The same noise has {self.restated}."
        )

    @property
    def coverage(self) -> str:
        """What the epsilon covers, for a privacy officer."""
        if self.conditional:
            holds = "only if the conditions above hold, and nothing has checked them"
            return f"It is differential privacy {holds}."
        if not self.private:
            return ""
        covered = self.covered + ", and every bit that left a site" * (self.trust != "trusted")
        whom = " for anyone who is in nothing that it leaves out" if self.uncounted else ""
        return f"This is differential privacy{whom}, and it covers {covered}."

    @property
    def had_enrolment(self) -> bool:
        """Whether sites enrolled and charged their ledgers. For the published QOP, none does."""
        return self.exchanges > 0

    @property
    def leaving(self) -> str:
        """The sentences that explain `min_sites`, for a plan that has it."""
        return (
            f"The training may go on with as few as {self.min_sites} of the sites, and its spare "
            "rounds are charged whether or not they are used. Every total keeps all of its noise. "
            "Totals from before and after a site leaves show that site's own sums, under that "
            "noise."
        )

    @property
    def sides(self) -> str:
        """The sentences on who is set aside and how the cost follows, or none if nobody is."""
        if not self.set_aside:
            return ""
        aside = listing(repr(each.name) for each in self.releases if each.set_aside)
        said = (
            f"A site sets each {self.unit} aside with a chance of {100 * self.set_aside:g}%, by a "
            "secret coin that lasts for the whole run, and the model is judged on those. The "
            f"releases on them are: {aside}. Every other release on the training table is on the "
            f"rest. No {self.unit} is on both sides, so each side's releases are composed on their "
            "own, and epsilon is the larger of the two results, not their sum."
        )
        if any(each.records == "held_out" for each in self.releases):
            said += " The held-out release counts on both sides, since anyone may be in that table."
        return said

    @property
    def trusted(self) -> str:
        """The sentences that say who must be trusted, and with what."""
        if self.trust == "trusted":
            return (
                "The server is trusted: it sees each site's exact sums and adds the noise. "
                "The guarantee holds against everyone else."
            )
        if self.trust == "local" or self.sites - self.colluders <= 1:
            return "Nobody is trusted: each site adds all of the noise before anything leaves it."
        return (
            f"Each of the {self.sites} sites adds a share of the noise and masks its reply, so "
            "that the server sees only the noisy total. The guarantee holds against the server "
            f"together with up to {self.colluders} of the sites; the others are trusted to add "
            "their share."
        )


def guarantee_of(plan: Plan) -> Guarantee:
    """What a plan promises before it runs, when it may still need all of its rounds."""
    return Guarantee(
        **plan.model_dump(include={"epsilon", "delta", "trust", "colluders", "sites", "min_sites"}),
        **plan.model_dump(include={"set_aside"}),
        **_conditions(plan.data),
        neighbours="add_or_remove",
        person=plan.data.person,
        exchanges=plan.rounds + 1,
        releases=[_terms(plan, release, count) for release, count in plan.releases],
    )


def conditional_guarantee(plan: ConditionalPlan) -> Guarantee:
    """What the published QOP promises. It releases its model, and has no rounds."""
    found = plan.calibration
    release = ReleaseTerms(
        name="model",
        count=1,
        mechanism="wishart",
        sample_rate=1.0,
        degrees_of_freedom=found.columns,
        scale=found.variance,
        dimension=found.assumed.dimension,
        output_noise=found.output_sigma,
        epsilons=list(found.epsilons),
        deltas=list(found.deltas),
        records="training",
        parts=[],
    )
    alone: Json = {"trust": "local", "colluders": 0, "person": None, "sites": 1, "exchanges": 0}
    return Guarantee(
        epsilon=plan.epsilon,
        delta=plan.delta,
        **_conditions(plan.schema, plan.conditions) | alone,
        format_version=FORMAT_VERSION,
        neighbours="replace",
        releases=[release],
    )


def _conditions(schema: Schema, others: Sequence[str] = ()) -> Json:
    listed = [*others, *[DRAFTED] * schema.drafted]
    return {"conditional": True, "conditions": listed} if listed else {}


def _terms(plan: Plan, release: Release, count: int) -> ReleaseTerms:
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
    stated = release.model_dump(
        include={"name", "mechanism", "sample_rate", "records", "set_aside"}
    )
    return ReleaseTerms(**stated, **plan.noise_terms(release), count=count, parts=parts)
