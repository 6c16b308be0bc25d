"""Tests whether a site holds people out at random in the way that the accountant assumes.

The accountant charges only for the costlier of the training split and the evaluation split. That is
valid if each person stays in exactly one split for a whole run, by an independent random draw. To
test it, a real site gets synthetic people whose rows each have a stratum to themselves. The
strata's sizes, released without noise, then show exactly whom each round included.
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
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.core.records.records import Records
from flower_raco.core.site.protocol import Enrolment, Envelope, Invitation, Round
from flower_raco.core.site.site import Site
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.inspection.embedding import OwnerEmbedder
from flower_raco.simulation.sites import InMemoryStore, SharedLedger, Simulator

_PEOPLE, _RUNS = 80, 20
"""The number of synthetic people, and of runs in each of the three scenarios of `_runs`.

With this many people, two random splits never match by accident.
"""
_PERSON_OF_ROW: Ints = np.concatenate([np.arange(_PEOPLE), np.tile(np.arange(0, _PEOPLE, 4), 2)])
"""The person of each row. Every fourth person has three rows, which are not adjacent."""
_PASSES = 3
"""How often a run requests both splits. The site is restarted before the last time."""
_ALPHA = 1e-6
"""The probability that one test of independence accuses an honest site."""

StartSite = Callable[[Ledger], Site]
"""A function that starts or restarts one site, from its ledger and its other stored state."""


class SplitAudit:
    """Tests a site's random split, by asking in turn who is used for training and who is held out.

    Args:
        share: The probability of being held out, as in the audited plan.
    """

    def __init__(self, share: float) -> None:
        self._share, self.rounds = share, 0
        rows = np.arange(len(_PERSON_OF_ROW))
        columns = {"row": {"categories": rows.tolist()}}
        data = {"label": "label", "classes": [0, 1], "person": "person", "columns": columns}
        schema = Schema.checked(data, "the audit of the split")
        table = pd.DataFrame({"row": rows, "person": _PERSON_OF_ROW, "label": 0}, dtype=object)
        self._records = ParsedTable(table, schema, OwnerEmbedder(cache=None)).records()
        self._model, self._plan = Linear(schema), _plan_of(schema, share)

    def fault(self) -> str | None:
        """Return a description of what is wrong with the site's random split, or None.

        The accountant assumes that each person stays in one split, by an independent draw.
        """
        with TemporaryDirectory() as folder:
            draws = []
            for number, (training, start) in enumerate(self._runs(Path(folder))):
                # One run of each kind is followed to its end. The others only show their split.
                is_followed = number % _RUNS == 0
                rounds = self._plan.rounds if is_followed else 1
                try:
                    touched = self._touched(training, start, rounds)
                except Refusal as refusal:
                    return f"the site could not go on once it was restarted: {refusal}"
                fault = _fault_within(touched) if is_followed else None
                if fault:
                    return fault
                draws.append(~touched[0, :_PEOPLE])
        return _fault_between(np.array(draws), self._share)

    def _runs(self, folder: Path) -> Iterator[tuple[str, StartSite]]:
        """Yield runs that must all have independent splits, each as its id and its site.

        The coordinator chooses the id. So reusing an id must not repeat the split of other data,
        and a new id must change the split of the same data.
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
        """Start a simulated site. Given saved records, it splits them as a real site does."""
        simulator = Simulator(self._plan.data, folder, None, self._model)
        site = simulator.site(0, self._plan.strata.sites[0], InMemoryStore(self._records), ledger)
        return replace(site, store=InMemoryStore(Records.load(snapshot))) if snapshot else site

    def _touched(self, training: str, start: StartSite, rounds: int) -> Mask:
        """Return which rows the first rounds of one run include, as (rounds, rows)."""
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
                touched.append(np.isin(np.arange(len(_PERSON_OF_ROW)), row_of[sizes != 0]))
        self.rounds += rounds
        return np.array(touched)


def _plan_of(schema: Schema, share: float) -> Plan:
    """Return a noiseless plan that counts the training split and the evaluation split in turn."""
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
    """Describe what is wrong with the rows that one run's rounds included, or return None."""
    rest, aside = touched[::2], touched[1::2]
    if (touched != touched[:, _PERSON_OF_ROW]).any():
        return "one person's rows were in different splits (training and evaluation)"
    if (rest[1] != rest[0]).any() or (aside[1] != aside[0]).any():
        return "people changed splits between rounds (training to evaluation, or back)"
    if (rest != rest[0]).any() or (aside != aside[0]).any():
        return "people changed splits when the site was restarted (training to evaluation, or back)"
    if (rest & aside).any():
        return "someone was in both splits, so was used for training and for evaluation"
    if not (rest | aside).all():
        return "someone was in neither split, so was not used for training or for evaluation"
    return None


def _fault_between(draws: Mask, share: float) -> str | None:
    """Describe any sign that the splits are not independent draws at the rate `share`.

    `draws` says who was held out, as (runs, people).
    """
    runs, people = draws.shape
    counts = draws.sum(axis=1)
    # A repeated split would skew the other tests too, so it is tested first.
    agreeing = draws.mean() ** 2 + (1 - draws.mean()) ** 2
    if _is_unlikely(_agreements(draws), people, agreeing):
        return "two runs did not have independent splits into training and evaluation"
    if _is_unlikely(counts.sum(keepdims=True), draws.size, share):
        return f"{draws.mean():.0%} of the people were held out, and not {share:.0%}"
    if bounds.is_too_steady(counts, people, _ALPHA):
        return "the number of people held out hardly varied between runs, unlike a random draw"
    are_linked = _is_unlikely(_agreements(draws.T), runs, agreeing)
    if are_linked or _is_unlikely(counts, people, share):
        return "people were not held out independently of one another"
    if _is_unlikely(draws.sum(axis=0), runs, share):
        return "a person's position in the table changed their probability of being held out"
    return None


def _agreements(draws: Mask) -> Ints:
    """Return, for each pair of rows of `draws`, the number of columns in which they are equal."""
    first, second = np.triu_indices(len(draws), 1)
    agreements: Ints = (draws[first] == draws[second]).sum(axis=1)
    return agreements


def _is_unlikely(counts: Ints, trials: int, probability: float) -> bool:
    """Return whether any count is too extreme for a binomial, allowing for the number of counts."""
    low = binom.cdf(counts.min(), trials, probability)
    high = binom.sf(counts.max() - 1, trials, probability)
    return bool(2 * counts.size * min(low, high) < _ALPHA)
