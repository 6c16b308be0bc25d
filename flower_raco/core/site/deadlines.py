"""How long a serving site takes over a round, whatever its records are.

A deadline follows from the plan, a public ceiling on rows, and this machine's speed on made-up
rows. No record has a part in it.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from flower_raco.core.base.arrays import Floats
from flower_raco.core.base.settings import Positive, Settings
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.records.rows import rows_of
from flower_raco.core.site.policy import row_bytes
from flower_raco.core.site.subnormals import Runner, flushing_thread
from flower_raco.core.site.summation import Summation
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import Broadcast

ROOM = 4
"""The factor from the work on a full table to its deadline, to allow for a busy machine."""
PAUSE_SECONDS = 0.2
"""The time added to each deadline, for a process that the system sets aside for a moment."""
DISK_BYTES_PER_SECOND = 25e6
"""The least speed assumed for reading and preparing a snapshot, also from a slow disk."""
_AWAKE_SECONDS = 0.04
"""How long before a deadline the sleeping ends. Half of it is more than Windows's 15.6 ms tick."""
_TELLING_SECONDS = 0.3
"""How long a timing must take to be well clear of the clock's noise."""
_LEAST_SAMPLED = 32
"""The fewest rows that a rehearsal's sample has on average, so that none is empty by chance."""
_REHEARSAL_BYTES = 2**28


class Deadlines(Settings):
    """The times, in seconds, that a serving site takes over its work on an approval's records."""

    rounds: dict[str, Positive]
    """The deadline of a round of each of the plan's releases, by the release's name."""
    snapshot: Positive
    """The deadline for loading the snapshot into memory, and again for deleting it."""

    @property
    def longest(self) -> float:
        """The time of the slowest round, if it also loads and deletes the snapshot."""
        return max(self.rounds.values()) + 2 * self.snapshot


def deadlines_for(plan: Plan, model: Model, ceiling: int) -> Deadlines:
    """Time each kind of release on made-up rows, and scale that to the ceiling on rows.

    No record is read, so a deadline tells nothing of the records. The work runs as it does in a
    worker: with subnormal numbers flushed, and on the same number of threads.

    Args:
        plan: The plan whose releases are timed.
        model: The site's own model for the plan.
        ceiling: The public limit on the rows of a table.
    """
    with flushing_thread() as run:
        timed = {
            kind: _seconds_for(plan, model, release, ceiling, run)
            for kind, release in _one_of_each_kind(plan).items()
        }
    rounds = {
        release.name: PAUSE_SECONDS + ROOM * timed[_kind_of(release)]
        for release, _ in plan.releases
    }
    reading = ceiling * _bytes_of_a_row(plan) / DISK_BYTES_PER_SECOND
    return Deadlines(rounds=rounds, snapshot=PAUSE_SECONDS + reading)


def warm_up(plan: Plan, model: Model) -> None:
    """Make each kind of release once on a synthetic row, and drop the result.

    A process's first release imports libraries and fills caches, for which no deadline allows.

    Args:
        plan: The plan whose releases the process is about to make.
        model: The model with which it will make them.
    """
    for release in _one_of_each_kind(plan).values():
        _time_release(plan, model, release, _synthetic(plan.data, 1, are_alike=False))


def takes_a_basis(plan: Plan) -> bool:
    """Whether the plan releases moments, without which it cannot whiten by a basis.

    Only such a plan's deadlines allow for a basis in the broadcast.
    """
    return any("moments" in plan.spans(release) for release, _ in plan.releases)


@contextmanager
def lasting(seconds: float, on_overrun: Callable[[], None]) -> Iterator[None]:
    """Make the block take exactly `seconds`, also if it fails. Each overrun doubles the time.

    This is the part of the guarantee that hides how long the work on the records took.
    """
    start = time.perf_counter()  # On Windows, `time.monotonic` may tick only every 15.6 ms.

    def wait() -> None:
        deadline, failure = seconds, None
        while time.perf_counter() > start + deadline:
            deadline *= 2
            try:
                on_overrun()
            except Exception as error:  # To fail at once would show just how long the work took.
                failure = error
        _wait_until(start + deadline)
        if failure:
            raise failure

    try:
        yield
    except Exception:  # But not an operator's signal to stop, after which no reply leaves.
        wait()
        raise
    wait()


def _wait_until(end: float) -> None:
    """Return when `time.perf_counter` reaches `end`, however long before that this is called.

    A system may round a sleep up to whole ticks, or lengthen it by a share. One sleep would then
    end late by an amount that follows from its length, and so from the work's. Each sleep here is
    for half of the time that is left, and the last moments are spent reading the clock.
    """
    left = end - time.perf_counter()
    while left > 0:
        if left > _AWAKE_SECONDS:
            time.sleep(left / 2)
        left = end - time.perf_counter()


def _kind_of(release: Release) -> object:
    """What decides the work of a release."""
    return release.parts, release.mechanism, release.sample_rate


def _one_of_each_kind(plan: Plan) -> dict[object, Release]:
    return {_kind_of(release): release for release, _ in plan.releases}


def _time_release(plan: Plan, model: Model, release: Release, records: Records) -> float:
    """Make a release on synthetic records at its costliest, and return the seconds that it took."""
    # Nothing is cached for a new cohort and a new basis.
    summation = Summation(records, model, plan, plan.strata, plan.strata.sites[0])
    broadcast, start = _costliest_broadcast(plan, model), time.perf_counter()
    costliest = _costliest_sample(plan, release, len(records))
    summation.noisy_sums(costliest, broadcast, plan.site_share, Randomness.for_use(None))
    return time.perf_counter() - start


def _seconds_for(plan: Plan, model: Model, release: Release, ceiling: int, run: Runner) -> float:
    """Estimate how long a release takes on `ceiling` rows.

    It times more and more made-up rows, until their work outweighs what any round costs. Unlike
    rows miss the processor's cache, and like ones queue to add to the same sums, so a table's
    rehearsal takes the slower of the two.
    """

    def timed(records: Records) -> float:
        return run(partial(_time_release, plan, model, release, records))

    def rehearse(rows: int) -> float:
        kinds = [False, True] if plan.family.has_coefficients else [False]
        return max(timed(_synthetic(plan.data, rows, are_alike)) for are_alike in kinds)

    most = min(ceiling, max(_REHEARSAL_BYTES // _bytes_of_a_row(plan), 1))
    rows, seconds = 1, min(rehearse(1), rehearse(1))
    telling = max(_TELLING_SECONDS, 4 * seconds)
    while rows < most and seconds < telling:
        rows = min(4 * rows, most)
        seconds = rehearse(rows)
    return seconds * ceiling / rows


def _costliest_sample(plan: Plan, release: Release, rows: int) -> Release:
    """The release at the sample rate at which to rehearse it on so many rows.

    The sample must not be empty, since its first row has a linear model whiten all the others. One
    person may hold most of the rows, so a sample of people can be nearly all of them. The rate
    stays below 1, as picking rows costs more than taking them all.
    """
    if release.sample_rate == 1:
        return release
    rate = 1.0 if plan.data.person else max(release.sample_rate, _LEAST_SAMPLED / rows)
    return release.model_copy(update={"sample_rate": min(rate, math.nextafter(1, 0))})


def _costliest_broadcast(plan: Plan, model: Model) -> Broadcast:
    draw = np.random.default_rng().normal
    return Broadcast(
        model.initial() + draw(0, 1e-3, model.initial().shape),
        prices=draw(size=plan.strata.shape) if plan.data.classes else None,
        basis=draw(size=(plan.data.width,) * 2) if takes_a_basis(plan) else None,
        temperature=2.0,  # Unlike the sharpness, so that probabilities are worked out twice.
    )


def _synthetic(schema: Schema, rows: int, are_alike: bool) -> Records:
    """Records that are stored just as a site's own: all different, or all the same."""
    random, distinct = np.random.default_rng(0), 1 if are_alike else rows
    codes = {
        name: np.resize(random.integers(count, size=distinct), rows)
        for name, count in schema.coded.items()
    }
    inputs: Encoded
    if schema.inputs:
        inputs = schema.inputs.synthetic(random, rows)
    else:

        def features(name: str, slots: Floats) -> None:
            slots[:] = random.uniform(-1, 1, (distinct, slots.shape[1]))

        blanks = {
            name: np.resize(random.random(distinct) < 0.5, rows) for name in schema.indicators
        }
        inputs = rows_of(schema, rows, codes, features, blanks)
    labels = np.resize(random.integers(len(schema.classes) or 1, size=distinct), rows)
    targets = random.uniform(*schema.span, rows) if schema.range else None
    return Records(inputs, labels, codes, np.arange(rows), targets)


def _bytes_of_a_row(plan: Plan) -> int:
    """The bytes of a row in its snapshot, and of its stratum in each partition."""
    spec = plan.data.inputs
    of_input = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize if spec else 0
    return row_bytes(plan.data) + of_input + 8 * len(plan.strata.partitions)
