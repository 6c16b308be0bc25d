"""Tests whether a site sets people aside as the accountant assumes, where a plan has two sides.

The accountant charges only the dearer side. That needs each person to be on just one side for a
whole run, by a coin of their own. So a real site gets made-up people whose rows each have a stratum
to themselves, and its sizes without noise show whom each round touched.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.stats import binom

from flower_raco.audit import bounds
from flower_raco.core.base.arrays import Ints, Mask
from flower_raco.core.models.linear import Linear
from flower_raco.core.privacy.ledger import Ledger
from flower_raco.core.privacy.plan import Part, Plan, Release, Stage
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.records.encoding import Parsed
from flower_raco.core.records.records import Records
from flower_raco.core.site.protocol import Enrolment, Envelope, Invitation, Round
from flower_raco.core.site.site import Site
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.simulation.sites import InMemory, SharedLedger, Simulator

_PEOPLE, _RUNS = 80, 20
"""The made-up people, and the runs of each kind. Equal coins then never come about by chance."""
_OWNERS: Ints = np.concatenate([np.arange(_PEOPLE), np.tile(np.arange(0, _PEOPLE, 4), 2)])
"""Whose each row is. Every fourth person has three rows, which lie apart."""
_PASSES = 3
"""How often a run asks for both sides. The site is restarted before the last time."""
_RISK = 1e-6
"""The chance that one test of the coins accuses an honest site."""

StartSite = Callable[[Ledger], Site]
"""Starts one site with this ledger, and with whatever else it keeps between its processes."""


class SplitAudit:
    """Runs of a plan that asks in turn who is not set aside, and who is."""

    def __init__(self, share: float) -> None:
        """Make up the people and the plan.

        Args:
            share: The chance of being set aside, as the audited plan has it.
        """
        self._share, self.rounds = share, 0
        rows = np.arange(len(_OWNERS))
        columns = {"row": {"categories": rows.tolist()}}
        data = {"label": "label", "classes": [0, 1], "person": "person", "columns": columns}
        schema = Schema.checked(data, "the roll call")
        table = pd.DataFrame({"row": rows, "person": _OWNERS, "label": 0}, dtype=object)
        self._records = Parsed(table, schema, OwnerEmbedder(cache=None)).records()
        self._model, self._plan = Linear(schema), _plan_of(schema, share)

    def fault(self) -> str | None:
        """Say how the site breaks the accountant's assumptions, or return None if it keeps them."""
        with TemporaryDirectory() as folder:
            coins = []
            for number, (training, start) in enumerate(self._runs(Path(folder))):
                # One run of each kind is followed to its end. The others only show their coins.
                is_followed = number % _RUNS == 0
                rounds = self._plan.rounds if is_followed else 1
                try:
                    touched = self._touched(training, start, rounds)
                except Refusal as refusal:
                    return f"the site could not go on once it was restarted: {refusal}"
                fault = _fault_within(touched) if is_followed else None
                if fault:
                    return fault
                coins.append(~touched[0, :_PEOPLE])
        return _fault_between(np.array(coins), self._share)

    def _runs(self, folder: Path) -> Iterator[tuple[str, StartSite]]:
        """Runs that must all have coins of their own, each as its id and its site.

        The coordinator picks the id, so it must neither fix the coins nor fail to change them.
        """
        snapshot, same_id = folder / "snapshot", secrets.token_hex(16)
        for number in range(_RUNS):
            yield same_id, partial(self._site, folder / str(number), None)
        for _ in range(_RUNS):
            snapshot.unlink(missing_ok=True)
            self._records.save(snapshot)
            yield same_id, partial(self._site, folder, snapshot)
        for _ in range(_RUNS):
            yield secrets.token_hex(16), partial(self._site, folder, snapshot)

    def _site(self, folder: Path, snapshot: Path | None, ledger: Ledger) -> Site:
        """A simulated site, or with a snapshot one that gets its coins as a real site does."""
        simulator = Simulator(self._plan.data, folder, None, self._model)
        site = simulator.site(0, self._plan.strata.sites[0], InMemory(self._records), ledger)
        return replace(site, store=InMemory(Records.load(snapshot))) if snapshot else site

    def _touched(self, training: str, start: StartSite, rounds: int) -> Mask:
        """Which rows each of the first rounds of one enrolment sums over, as (rounds, rows)."""
        invitation = Envelope(Invitation(training=training, plan=self._plan).to_bytes())
        body = Broadcast(self._model.initial()).to_bytes()
        row_of = self._plan.strata.partitions[0].codes("row")
        touched = []
        with closing(SharedLedger(None)) as ledger:
            site = start(ledger)
            roster = (Enrolment.from_bytes(site.enrol(invitation).header),)
            for number in range(1, rounds + 1):
                if number == self._plan.rounds - 1:
                    site = start(ledger)
                    site.enrol(invitation)
                asked = Round(training=training, number=number, roster=roster)
                sizes = np.frombuffer(site.release(Envelope(asked.to_bytes(), body)).body, "<i8")
                touched.append(np.isin(np.arange(len(_OWNERS)), row_of[sizes != 0]))
        self.rounds += rounds
        return np.array(touched)


def _plan_of(schema: Schema, share: float) -> Plan:
    sizes = (Part(statistic="sizes"),)
    both = (
        Release(name="rest", parts=sizes, noise_multiplier=0.0),
        Release(name="aside", parts=sizes, noise_multiplier=0.0, set_aside=True),
    )
    return Plan(
        data=schema,
        crossings=(("row",),),
        stages=(Stage(releases=both, count=_PASSES),),
        epsilon=None,
        delta=1e-5,
        trust="local",
        colluders=0,
        sites=1,
        set_aside=share,
    )


def _fault_within(touched: Mask) -> str | None:
    """What is wrong with the rows that one run's rounds touched, if anything."""
    rest, aside = touched[::2], touched[1::2]
    if (touched != touched[:, _OWNERS]).any():
        return "one person's rows were on different sides"
    if (rest[1] != rest[0]).any() or (aside[1] != aside[0]).any():
        return "people changed sides between rounds"
    if (rest != rest[0]).any() or (aside != aside[0]).any():
        return "people changed sides when the site was restarted"
    if (rest & aside).any():
        return "someone was on both sides"
    if not (rest | aside).all():
        return "someone was on neither side"
    return None


def _fault_between(coins: Mask, share: float) -> str | None:
    """What shows that these coins, as (runs, people), are not all independent with this chance."""
    runs, people = coins.shape
    counts = coins.sum(axis=1)
    # Repeated coins would skew the other tests too, so they are named first.
    agreeing = coins.mean() ** 2 + (1 - coins.mean()) ** 2
    if _is_unlikely(_agreements(coins), people, agreeing):
        return "two runs did not have independent coins"
    if _is_unlikely(counts.sum(keepdims=True), coins.size, share):
        return f"{coins.mean():.0%} of the people were set aside, and not {share:.0%}"
    if bounds.is_too_steady(counts, people, _RISK):
        return "the number of people set aside hardly varied between runs"
    are_linked = _is_unlikely(_agreements(coins.T), runs, agreeing)
    if are_linked or _is_unlikely(counts, people, share):
        return "people did not have independent coins"
    if _is_unlikely(coins.sum(axis=0), runs, share):
        return "a person's place in the table changed their chance of being set aside"
    return None


def _agreements(coins: Mask) -> Ints:
    """For each pair of rows, the number of places in which they are equal."""
    first, second = np.triu_indices(len(coins), 1)
    agreements: Ints = (coins[first] == coins[second]).sum(axis=1)
    return agreements


def _is_unlikely(counts: Ints, trials: int, chance: float) -> bool:
    """Whether any of these counts is too far out for a binomial, allowing for their number."""
    low, high = binom.cdf(counts.min(), trials, chance), binom.sf(counts.max() - 1, trials, chance)
    return bool(2 * counts.size * min(low, high) < _RISK)
