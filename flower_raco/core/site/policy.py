"""How much a plan may make a site build and keep, whether or not it pays.

No record counts towards this. A limit on the whole table would tell its number of rows.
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

_BESIDE_THE_COLUMNS = 4
"""The numbers in a row beside its columns: the constant feature, class, target and person."""


class Limits(Settings):
    """The `[limits]` table of a site file."""

    row_bytes: Count = 2**16
    """The most bytes in one row's encoded columns.

    The default admits 4,000 columns of numbers with their indicators, or 5,400 of categories.
    """
    input_numbers: Count = 2**16
    """The most numbers in one record's arrays of `data.input`.

    The default admits colour images of 128 by 128 pixels.
    """
    parameters: Count = MAX_PARAMETERS
    plan_bytes: Count = 2**20
    """The most bytes in a plan as the ledger keeps it.

    A plan with 4,000 long category names takes a quarter of the default.
    """
    snapshots: Count = 24
    """The most snapshots of unfinished trainings.

    Token payments would otherwise keep any number of them.
    """
    trainings: Count = 250
    """The most charged trainings. The ledger keeps the plan and last reply of each for ever."""

    def require_within(self, plan: Plan, charged: int) -> None:
        """Refuse a plan that is past a limit. No record has a say in this.

        `charged` is the number of trainings that the ledger has charged so far.
        """
        if charged >= self.trainings:
            detail = f"{charged} trainings are charged; [limits] needs trainings = {charged + 1}"
            raise Refusal(Code.FULL, detail)
        needs = {
            "row_bytes": row_bytes(plan.data),
            "input_numbers": math.prod(plan.data.inputs.shape) if plan.data.inputs else 0,
            "parameters": math.prod(plan.dimensions.parameters),
            "plan_bytes": len(plan.text.encode()),
        }
        for key, need in needs.items():
            if need > (limit := getattr(self, key)):
                detail = f"the job needs {key} = {need}, and [limits] allows {limit}"
                raise Refusal(Code.TOO_LARGE, detail)


def row_bytes(schema: Schema) -> int:
    """The most bytes that one row's encoded columns take.

    A column of categories takes its code and its feature's place, however many it declares. A curve
    takes the places and values of two hats, and an indicator as much as its number.
    """
    own = sum(4 if column.categories else 8 * column.width for column in schema.columns.values())
    own += 8 * len(schema.indicators)
    return own + 8 * len(schema.coded) + 24 * len(schema.curves) + 8 * _BESIDE_THE_COLUMNS


class Policy(Settings):
    trust: Annotated[tuple[Trust, ...], Field(min_length=1)] = ("local", "secure")
    min_colluders: Annotated[int, Field(strict=True, ge=0)] = 1
    person: str | None = None
    peers: dict[SiteName, Pin] = Field(default_factory=dict)
    trust_roster: bool = False

    def own_name(self, name: str) -> str:
        """What the site's own files call one of a job's columns."""
        return name

    def require_allowed(self, plan: Plan, site: str) -> None:
        """Refuse a plan whose sites, trust mode, person or colluders the policy does not allow.

        Only the plan and the policy decide this, and no record.
        """
        if plan.invited and site not in plan.invited:
            raise Refusal(Code.NOT_INVITED, f"federation.sites does not name {site!r}")
        if plan.trust not in self.trust:
            raise Refusal(Code.TRUST, f"the site file's `trust` does not list {plan.trust!r}")
        # Another column would tie records together in a way that the guarantee does not cover.
        if (person := plan.data.person and self.own_name(plan.data.person)) != self.person:
            detail = f"the job's person is {person!r} and the site's is {self.person!r}"
            raise Refusal(Code.PERSON, detail)
        if not _leans_on_peers(plan):
            return
        if plan.colluders < self.min_colluders:
            detail = f"the job allows for {plan.colluders} colluders, not {self.min_colluders}"
            raise Refusal(Code.COLLUDERS, detail)
        pinned = {site, *self.peers}
        if not self.trust_roster and (len(pinned) < plan.sites or set(plan.invited) - pinned):
            detail = f"the job has {plan.sites} sites, and the keys of some are not under [peers]"
            raise Refusal(Code.ROSTER, detail)

    def require_small(self, plan: Plan, charged: int) -> None:
        """Refuse a plan too large to build unpaid. Whoever holds the data needs no such limit."""

    def terms(self, plan: Plan) -> Terms:
        """What this site will ask of the roster: its pins, and whether every peer needs one.

        Peers that the plan does not name are none of this coordinator's business.
        """
        invited = plan.invited or self.peers
        pins = {name: pin for name, pin in self.peers.items() if name in invited}
        return Terms(pins=pins, needs_pins=_leans_on_peers(plan) and not self.trust_roster)

    def serving_terms(self, plan: Plan) -> Terms:
        """The `terms` of a serving site, which counts each peer that does not serve as a colluder.

        A coordinator can read such a peer's key, and so take its masks and its noise off a total.
        """
        spare = plan.colluders - self.min_colluders if _leans_on_peers(plan) else None
        return self.terms(plan).model_copy(update={"most_exposed": spare})

    def require_serving_peers(self, plan: Plan, site: str) -> None:
        """Refuse a plan whose peers, going by their pins, are sure to break the `serving_terms`.

        Args:
            plan: A plan that `require_allowed` accepts.
            site: This site's name.
        """
        terms = self.serving_terms(plan)
        pins = {name: pin for name, pin in terms.pins.items() if name != site}
        exposed = [name for name, pin in pins.items() if not pin.serving]
        if not plan.invited:  # The plan's peers may be any of those pinned, or others on trust.
            needed = 0 if self.trust_roster else plan.sites - 1 - (len(pins) - len(exposed))
            exposed = exposed[: max(needed, 0)]
        objection = terms.objection_to_exposed(exposed)
        if objection:
            raise Refusal(Code.COLLUDERS, f"this site {objection}")

    def require_roster(self, asked: Round, plan: Plan, own: Enrolment, terms: Terms) -> None:
        """Refuse a roster, or a list of who has left, that the plan or the terms rule out.

        A server that invented peers would have this site add too little noise.
        """
        roster = asked.roster
        if asked.has_repeats or len(roster) != plan.sites:
            raise Refusal(
                Code.ROSTER, "the roster repeats a name or key, or is not the plan's size"
            )
        is_present = own.site in asked.places and asked.present[asked.places[own.site]] == own
        if not is_present or (plan.invited and asked.names != plan.invited):
            raise Refusal(Code.ROSTER, "the sites present are not among those which enrolled")
        if objection := terms.objection(own.site, roster):
            raise Refusal(Code.ROSTER, f"this site {objection}")
        if len(asked.present) + len(asked.left) != len(roster):
            raise Refusal(Code.ROSTER, "those said to have left are not sites of the roster")
        if len(asked.present) < (plan.min_sites or plan.sites):
            raise Refusal(Code.ROSTER, "fewer sites remain than the plan allows")


def _leans_on_peers(plan: Plan) -> bool:
    """Whether a site adds less than all of the noise, and relies on its peers for the rest."""
    return plan.trust == "secure" and plan.site_share < 1
