"""The operator's rules for which plans, and which rosters (lists of sites), a site accepts.

The rules answer two threats. A coordinator could weaken the guarantee, for example by asking for a
trust mode without noise, or by inventing peers so that the site adds too small a share of the
noise. It could also exhaust the site's memory or disk, which costs it little or no privacy budget.

No rule looks at a record, so a refusal reveals nothing about the data. That is why the limits apply
to one row: a limit on the whole table would reveal its number of rows.
"""

import math
from typing import Annotated

from pydantic import Field

from flower_raco.core.base.settings import Count, Settings
from flower_raco.core.models.model import MAX_PARAMETERS
from flower_raco.core.privacy.plan import Plan, SiteName, Trust
from flower_raco.core.privacy.refusal import Code, Refusal
from flower_raco.core.site.protocol import Enrolment, Pin, Round, Terms
from flower_raco.core.spec.schema import Schema

_EXTRA_NUMBERS = 4
"""How many numbers a row stores besides its columns: a constant, class, target and person id."""


class Limits(Settings):
    """The `[limits]` section of a site file, which caps the memory and disk that jobs may use."""

    row_bytes: Count = 2**16
    """The most bytes in one encoded row.

    The default allows 4,000 numeric columns with indicators for blanks, or 5,400 categorical ones.
    """
    input_numbers: Count = 2**16
    """The most numbers in the `data.input` arrays of one record.

    The default allows colour images of 128 by 128 pixels.
    """
    parameters: Count = MAX_PARAMETERS
    """The most trained parameters in a model."""
    plan_bytes: Count = 2**20
    """The most bytes in a plan, as the ledger stores it.

    A plan with 4,000 long category names takes a quarter of the default.
    """
    snapshots: Count = 24
    """The most unfinished runs for which a site on a SuperNode keeps a copy of its records.

    Otherwise a coordinator could fill the disk by starting many runs with a tiny epsilon.
    """
    trainings: Count = 250
    """The most runs that may ever be charged to the site's privacy budget.

    The limit exists because the ledger keeps the plan and the last reply of each run for ever.
    """

    def require_within(self, plan: Plan, charged: int) -> None:
        """Refuse a plan that exceeds a limit, before anything is built for it.

        Args:
            plan: The plan of a new run.
            charged: How many runs have been charged to the site's privacy budget so far.

        Raises:
            Refusal: If the site has no room for another run, or the plan is too large.
        """
        if charged >= self.trainings:
            detail = f"{charged} runs fill the ledger; set trainings = {charged + 1} under [limits]"
            raise Refusal(Code.FULL, detail)
        needs = {
            "row_bytes": row_bytes(plan.data),
            "input_numbers": math.prod(plan.data.inputs.shape) if plan.data.inputs else 0,
            "parameters": math.prod(plan.dimensions.parameters),
            "plan_bytes": len(plan.text.encode()),
        }
        for key, need in needs.items():
            if need > getattr(self, key):
                detail = f"the job needs {key} = {need}, but [limits] allows {getattr(self, key)}"
                raise Refusal(Code.TOO_LARGE, detail)


def row_bytes(schema: Schema) -> int:
    """Return the most bytes that one encoded row takes, not counting any `data.input` arrays.

    A categorical column stores a code and the index of its one-hot feature, however many categories
    it has. A shape function of an additive model stores the indices and values of two features. An
    indicator takes as much as a number, and so do a weight and each output of an external model.
    A `pairs` model adds a number for each interaction, and at most one for each column's bin.
    The row is encoded once more for each column of clusters.

    Args:
        schema: The job's `[data]` section, which declares the columns.
    """
    columns = sum(4 if each.categories else 8 * each.width for each in schema.columns.values())
    numbers = (
        len(schema.all_indicators) + len(schema.coded) + 3 * len(schema.curves) + _EXTRA_NUMBERS
    )
    outputs = schema.outputs + 1 if schema.external else 0
    of_pairs = schema.interactions + len(schema.pairable) if schema.interactions else 0
    columns += sum(row_bytes(schema.clustered_by(each)) for each in schema.cluster_columns.values())
    return columns + 8 * (numbers + outputs + of_pairs + bool(schema.weight))


class Policy(Settings):
    """The rules for which jobs and peers a site accepts. No coordinator can change them."""

    trust: Annotated[tuple[Trust, ...], Field(min_length=1)] = ("local", "secure")
    """The trust modes that a plan may use. A mode says who adds the noise, and who is trusted."""
    min_colluders: Annotated[int, Field(strict=True, ge=0)] = 1
    """The fewest sites colluding with the coordinator that a `secure` plan must withstand."""
    person: str | None = None
    """The site's column that identifies a person, or None if each row is protected by itself."""
    peers: dict[SiteName, Pin] = Field(default_factory=dict)
    """The other sites' public keys, which the operator got from those sites directly."""
    trust_roster: bool = False
    """Whether to accept peers that are not in `peers`. A coordinator could invent those."""
    limits: Limits | None = Limits()
    """The limits on a plan's size. Only a simulated site may use None, which means no limits."""

    def own_name(self, name: str) -> str:
        """Return the name that a column has in the site's own files.

        Args:
            name: The column's name in jobs.
        """
        return name

    def require_allowed(self, plan: Plan, site: str) -> None:
        """Refuse a plan that breaks one of the rules.

        Args:
            plan: The plan to check.
            site: This site's name.

        Raises:
            Refusal: If the plan's sites, trust mode or person column are not allowed, or if the
                plan withstands too few colluding sites.
        """
        if plan.invited and site not in plan.invited:
            raise Refusal(Code.NOT_INVITED, f"the job's federation.sites does not list {site!r}")
        if plan.trust not in self.trust:
            raise Refusal(Code.TRUST, f"the site file's `trust` does not list {plan.trust!r}")
        # Grouping rows by any other column would protect something other than the site's people.
        person = plan.data.person and self.own_name(plan.data.person)
        if person != self.person:
            detail = f"`person` is {person!r} in the job, but {self.person!r} in the site file"
            raise Refusal(Code.PERSON, detail)
        if not _relies_on_peers(plan):
            return
        if plan.colluders < self.min_colluders:
            detail = f"privacy.colluders is {plan.colluders}; this site needs {self.min_colluders}"
            raise Refusal(Code.COLLUDERS, detail)
        pinned = {site, *self.peers}
        if not self.trust_roster and (len(pinned) < plan.sites or set(plan.invited) - pinned):
            detail = f"the job has {plan.sites} sites; add every other site's key under [peers]"
            raise Refusal(Code.ROSTER, detail)

    def terms(self, plan: Plan) -> Terms:
        """Return what the site requires of the other sites in a run, such as their public keys.

        If the plan names its sites, the terms leave out all other peers. The coordinator sees the
        terms, and need not learn who else the site works with.

        Args:
            plan: The run's plan.
        """
        invited = plan.invited or self.peers
        pins = {name: pin for name, pin in self.peers.items() if name in invited}
        return Terms(pins=pins, needs_pins=_relies_on_peers(plan) and not self.trust_roster)

    def serving_terms(self, plan: Plan) -> Terms:
        """Return the `terms` for `site serve`, which count each peer on a SuperNode as a colluder.

        A coordinator's app can read the key of such a peer, and so remove that peer's masks and
        noise from the sum of the sites' replies.

        Args:
            plan: The run's plan.
        """
        spare = plan.colluders - self.min_colluders if _relies_on_peers(plan) else None
        return self.terms(plan).model_copy(update={"most_exposed": spare})


def require_roster(asked: Round, plan: Plan, own: Enrolment, terms: Terms) -> None:
    """Refuse a round unless its lists of enrolled sites (the roster) and dropouts are acceptable.

    A site's share of the noise falls as the number of sites grows. So a coordinator that invented
    peers would make the site add too little noise.

    Args:
        asked: The round's header.
        plan: The run's plan.
        own: This site's own entry, which must be in the roster unchanged.
        terms: What this site requires of its peers.

    Raises:
        Refusal: If the sites do not match the plan, or break the terms.
    """
    if asked.has_repeats or len(asked.roster) != plan.sites:
        raise Refusal(Code.ROSTER, "the site list repeats a name or key, or has the wrong length")
    is_present = own.site in asked.indices and asked.present[asked.indices[own.site]] == own
    if not is_present or (plan.invited and asked.names != plan.invited):
        raise Refusal(Code.ROSTER, "the site list lacks this site's own entry, or the plan's sites")
    if objection := terms.objection(own.site, asked.roster):
        raise Refusal(Code.ROSTER, f"this site {objection}")
    if len(asked.present) + len(asked.left) != len(asked.roster):
        raise Refusal(Code.ROSTER, "the round's list of dropouts does not match the enrolled sites")
    if len(asked.present) < (plan.min_sites or plan.sites):
        raise Refusal(Code.ROSTER, "more sites have dropped out than the plan allows")


def _relies_on_peers(plan: Plan) -> bool:
    """Return whether a site adds only part of the noise, and relies on its peers for the rest."""
    return plan.trust == "secure" and plan.site_share < 1
