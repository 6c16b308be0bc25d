"""Setting and keeping the fixed times at which `flower-raco site serve` sends its replies.

The threat is timing. How long a round's work takes depends on the records, so a coordinator with a
clock could detect one record, however much noise the reply has. A serving site therefore holds each
reply back until a deadline.

A deadline depends only on the plan, a public limit on the number of rows, and a timing run that
measures this machine on synthetic rows. If the work overruns, the deadline is doubled. The
coordinator can see the delay, and the privacy guarantee does not cover that leak, so the timing run
assumes the worst case.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from flower_raco.core.base.arrays import Floats, Ints
from flower_raco.core.base.settings import Positive, Settings
from flower_raco.core.gradients.linear import MOST_KEPT
from flower_raco.core.models.model import Model
from flower_raco.core.privacy.plan import Plan, Release
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.records.records import Encoded, Records
from flower_raco.core.records.rows import CompactRows, build_rows
from flower_raco.core.site.policy import row_bytes
from flower_raco.core.site.subnormals import Runner, flushing_thread
from flower_raco.core.site.summation import Summation
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.clusters import forms_shape

_SAFETY_FACTOR = 4
"""A deadline is this multiple of the time that a full table takes, to allow for a busy machine."""
_PAUSE_SECONDS = 0.2
"""The time added to each deadline, in case the system suspends the process for a moment."""
_DISK_BYTES_PER_SECOND = 25e6
"""The speed assumed for reading and preparing a snapshot. It is low, to allow for a slow disk."""
_BUSY_WAIT_SECONDS = 0.04
"""How long before a deadline to switch from sleeping to a busy wait.

The shortest sleep is half of this time, which still exceeds Windows's 15.6 ms timer step.
"""
_MIN_SAMPLED_ROWS = 32
"""The lowest expected size of a sample in a timing run, so that no sample is empty by chance."""
_MAX_SYNTHETIC_BYTES = 2**28
"""The largest synthetic table that a timing run builds."""


class Deadlines(Settings):
    """The fixed times, in seconds, that a site's work takes, so that delays reveal no record."""

    rounds: dict[str, Positive]
    """The deadline for one round of each planned release (set of noisy sums), by release name."""
    snapshot: Positive
    """The deadline for loading the stored records into memory, and also that for deleting them."""

    @property
    def longest(self) -> float:
        """The time of the slowest round, if that round also loads and deletes the snapshot."""
        return max(self.rounds.values()) + 2 * self.snapshot


@contextmanager
def fixed_duration(seconds: float, on_overrun: Callable[[], None]) -> Iterator[None]:
    """Make a block of code take a fixed time, even if it raises an exception.

    This is the part of the privacy guarantee that hides how long the work on the records took.

    Args:
        seconds: How long the block must take. If the work takes longer, the time is doubled as
            often as needed.
        on_overrun: Called for each doubling.

    Raises:
        Exception: Whatever the block or `on_overrun` raised, but only after the wait.
    """
    start = time.perf_counter()  # On Windows, `time.monotonic` may advance only every 15.6 ms.

    def wait() -> None:
        deadline, failure = seconds, None
        while time.perf_counter() > start + deadline:
            deadline *= 2
            try:
                on_overrun()
            except Exception as error:  # Failing at once would reveal how long the work took.
                failure = error
        _wait_until(start + deadline)
        if failure:
            raise failure

    try:
        yield
    except Exception:  # An operator's signal to stop needs no wait, as no reply follows it.
        wait()
        raise
    wait()


def _wait_until(end: float) -> None:
    """Wait until `time.perf_counter` reaches `end`, as precisely after a long wait as a short one.

    A system may round a sleep up to its timer's step, or lengthen it by a percentage. A single
    sleep would then end late by an amount that reveals its length, and so the length of the work.
    Each sleep here is for half of the remaining time, and the last moments are a busy wait.
    """
    while (remaining := end - time.perf_counter()) > 0:
        if remaining > _BUSY_WAIT_SECONDS:
            time.sleep(remaining / 2)


def deadlines_for(plan: Plan, model: Model, max_rows: int, min_seconds: float = 0.3) -> Deadlines:
    """Compute a deadline for each release (set of noisy sums) by timing it on synthetic rows.

    The measured times are scaled up to a table of `max_rows` rows.

    No record is read, so the deadlines reveal nothing about the records. The work runs as it does
    in the worker process that answers real rounds: with subnormal numbers flushed to zero, and on
    the same number of threads.

    Args:
        plan: The plan whose releases are timed.
        model: The site's own model for the plan.
        max_rows: The public upper limit on the rows of a table.
        min_seconds: How long a measurement must take to be well above the clock's noise.

    Returns:
        The deadlines to store with the plan's approval.
    """
    with flushing_thread() as run:
        estimate = partial(_estimate, plan, model, max_rows, min_seconds, run)
        work = {kind: estimate(release) for kind, release in _one_of_each_kind(plan).items()}
    rounds = {
        release.name: _PAUSE_SECONDS + _SAFETY_FACTOR * work[_kind_of(release)]
        for release, _ in plan.releases
    }
    reading = max_rows * _bytes_per_row(plan) / _DISK_BYTES_PER_SECOND
    return Deadlines(rounds=rounds, snapshot=_PAUSE_SECONDS + reading)


def warm_up(plan: Plan, model: Model) -> None:
    """Compute each kind of release (set of noisy sums) on a synthetic row, and discard the result.

    A process's first release imports libraries and fills caches. No deadline allows for that time.

    Args:
        plan: The plan whose releases the process is about to make.
        model: The model with which it will make them.
    """
    for release in _one_of_each_kind(plan).values():
        _time_release(plan, model, release, _synthetic(plan.data, 1, are_identical=False))


def allows_whitening(plan: Plan) -> bool:
    """Return whether a plan's deadlines allow for a whitening matrix in the broadcast.

    The broadcast is the public state that the coordinator sends with each round. Whitening is timed
    only if the plan releases the features' second moments, from which that matrix is computed.

    Args:
        plan: The approved plan.
    """
    return any("moments" in plan.spans(release) for release, _ in plan.releases)


def _kind_of(release: Release) -> object:
    """Return a key that is equal for releases (sets of noisy sums) that take equally long."""
    return release.parts, release.mechanism, release.sample_rate


def _one_of_each_kind(plan: Plan) -> dict[object, Release]:
    """Pick one release to time from each group with the same sums, mechanism and sample rate."""
    return {_kind_of(release): release for release, _ in plan.releases}


def _estimate(
    plan: Plan, model: Model, max_rows: int, min_seconds: float, run: Runner, release: Release
) -> float:
    """Estimate how many seconds one release (set of noisy sums) takes on `max_rows` rows.

    Larger and larger synthetic tables are timed, until the work on the rows outweighs a round's
    fixed cost. Distinct rows miss the processor's cache, and identical rows queue to add to the
    same sums. Features that are 0 in every row save later work, but first cost a copy of the
    others. So any model but a network is timed on all three, and the slowest time counts.
    """

    def time_on(rows: int) -> float:
        tables = _slowest_tables(plan, rows)
        return max(run(partial(_time_release, plan, model, release, table)) for table in tables)

    most_rows = min(max_rows, max(_MAX_SYNTHETIC_BYTES // _bytes_per_row(plan), 1))
    rows, seconds = 1, min(time_on(1), time_on(1))
    long_enough = max(min_seconds, 4 * seconds)
    while rows < most_rows and seconds < long_enough:
        rows = min(4 * rows, most_rows)
        seconds = time_on(rows)
    return seconds * max_rows / rows


def _time_release(plan: Plan, model: Model, release: Release, records: Records) -> float:
    """Compute a release's noisy sums on synthetic records, and return the worst-case seconds."""
    # A new summation and a new whitening matrix make sure that nothing is cached.
    summation = Summation(records, model, plan, plan.strata, plan.strata.sites[0])
    broadcast = _slowest_broadcast(plan, model)
    start = time.perf_counter()
    slowest = _with_slowest_sample(plan, release, len(records))
    summation.noisy_sums(slowest, broadcast, plan.site_share, Randomness.for_use(None))
    return time.perf_counter() - start


def _with_slowest_sample(plan: Plan, release: Release, rows: int) -> Release:
    """Copy a release, with the sample rate at which to time it on a table of `rows` rows.

    The sample must not be empty, because a linear model whitens the whole table as soon as one row
    is sampled. If the job has a `person` column, one person may own most of the rows, so a sample
    can be nearly the whole table. The rate stays below 1, as picking rows is slower than using all.
    """
    if release.sample_rate == 1:
        return release
    rate = 1.0 if plan.data.person else max(release.sample_rate, _MIN_SAMPLED_ROWS / rows)
    return release.model_copy(update={"sample_rate": min(rate, math.nextafter(1, 0))})


def _slowest_broadcast(plan: Plan, model: Model) -> Broadcast:
    """Make random inputs for a round that turn on all the optional work that the plan allows."""
    draw, forms = np.random.default_rng().normal, forms_shape(plan.data)
    return Broadcast(
        model.initial() + draw(0, 1e-3, model.initial().shape),
        prices=draw(size=plan.strata.shape) if plan.data.classes else None,
        basis=draw(size=(plan.data.width,) * 2) if allows_whitening(plan) else None,
        temperature=2.0,  # It differs from the sharpness, so probabilities are computed twice.
        cluster_forms=draw(size=forms) if forms else None,
    )


def _slowest_tables(plan: Plan, rows: int) -> Iterator[Records]:
    """Make, one at a time, each kind of synthetic table on which a release may be slowest."""
    yield _synthetic(plan.data, rows, are_identical=False)
    if plan.network:
        return
    yield _synthetic(plan.data, rows, are_identical=True)
    table = _synthetic(plan.data, rows, are_identical=False)
    if isinstance(table.inputs, CompactRows):
        numbers = table.inputs.numbers
        numbers[:, int(MOST_KEPT * numbers.shape[1]) :] = 0  # This makes the largest copy.
        yield table


def _synthetic(schema: Schema, rows: int, are_identical: bool) -> Records:
    """Make random records that are stored exactly as a site's real records are."""
    random, distinct = np.random.default_rng(0), 1 if are_identical else rows

    def integers(below: int) -> Ints:
        return np.resize(random.integers(below, size=distinct), rows)

    def fill(name: str, features: Floats) -> None:
        features[:] = random.uniform(-1, 1, (distinct, features.shape[1]))

    codes = {name: integers(count) for name, count in schema.coded.items()}
    if schema.external:
        logits = np.resize(random.normal(0, 3, (distinct, schema.outputs)), (rows, schema.outputs))
        inputs: Encoded = np.column_stack([logits, integers(len(schema.classes))])
    elif schema.inputs:
        inputs = schema.inputs.synthetic(random, rows)
    else:
        counts = {name: at.stop - at.start for name, at in schema.indicator_slices.items()}
        indicators = {name: integers(2 * n)[:, None] == np.arange(n) for name, n in counts.items()}
        inputs = build_rows(schema, rows, codes, fill, indicators)
        # A linear model would skip a feature that is 0 in every row, which saves it time.
        inputs.numbers[:, ~inputs.numbers.any(axis=0)] = 1
    labels = integers(len(schema.classes) if schema.classes and schema.labelled else 1)
    targets = random.uniform(*schema.span, rows) if schema.range else None
    scaled = random.uniform(0, 1, rows) if schema.weight else None
    return Records(inputs, labels, codes, np.arange(rows), targets, scaled_weights=scaled)


def _bytes_per_row(plan: Plan) -> int:
    """Return the bytes of one encoded row, plus an 8-byte index for each grouping of the rows."""
    inputs = plan.data.inputs
    input_bytes = math.prod(inputs.shape) * np.dtype(inputs.dtype).itemsize if inputs else 0
    return row_bytes(plan.data) + input_bytes + 8 * len(plan.strata.partitions)
