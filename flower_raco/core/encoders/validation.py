"""Tries an encoder on synthetic cells, to see whether an embedding depends on its cell alone.

A network's dropout can be seeded alike for all records. An encoder's draws cannot, since its
threads share the generators: a cell's draws would depend on the cells before it. For the same
reason an encoder may not write to its own attributes, even if one thread would not notice.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from flower_raco.core.base.device import Device, unless_failing, unless_record_is_bad
from flower_raco.core.base.model_state import State, fingerprint, first_change, state_of

_REMEMBERS = "it remembers earlier inputs or draws random numbers, as {!r} changes"


class Vetted(NamedTuple):
    fault: str | None
    """What the encoder was seen to do that ties cells together, or None."""
    known_good: bytes
    """The largest probe that it embedded. A lack of memory shows best on that one."""


def validate_encoder(
    parts: Mapping[str, object],
    embed: Callable[[bytes], NDArray[np.float32] | None],
    probes: Sequence[bytes],
    odd_passes: Iterable[Callable[[], object]],
    device: Device,
) -> Vetted:
    """Look for random draws and for memory of earlier cells. This is a test, and no proof.

    Args:
        parts: The encoder's model and the like, by name. They have run once, and so have made
            whatever they make on first use.
        embed: Gives a cell's embedding, or None if the encoder cannot embed the cell.
        probes: Synthetic cells from small to large, of which the first is known to work.
        odd_passes: Further passes of the model. They may fail, but must not change it.
        device: Where the encoder computes.
    """
    state, known_good, first = state_of(parts), probes[0], []
    for probe in probes:
        with _moved_generators(device):
            generators = _generators(device)
            try:
                embedding = embed(probe)
            except Exception:  # Unless the probe has broken the encoder, the machine is at fault.
                if not first_change(state, state_of(parts)):
                    raise
                embedding = None
            drawn = first_change(generators, _generators(device))
        if drawn:
            return Vetted(f"it draws random numbers in eval mode, from {drawn}", known_good)
        changed = first_change(state, state_of(parts))
        if changed:
            return Vetted(_REMEMBERS.format(changed), known_good)
        first.append(fingerprint(embedding))
        if embedding is not None:
            known_good = probe
    for odd_pass in odd_passes:
        with torch.no_grad():
            has_failed = unless_failing(odd_pass) is None
            if has_failed and not first_change(state, state_of(parts)):
                # If it was the machine that failed, the pass has shown nothing yet.
                unless_record_is_bad(odd_pass, partial(embed, known_good))
        changed = first_change(state, state_of(parts))
        if changed:
            return Vetted(_REMEMBERS.format(changed), known_good)
    # In the reverse order, each probe follows another one than it did the first time.
    again = [fingerprint(embed(probe)) for probe in reversed(probes)]
    if again[::-1] != first:
        fault = "it draws random numbers or remembers earlier inputs, as one input gave two results"
        return Vetted(fault, known_good)
    return Vetted(None, known_good)


def _generators(device: Device) -> State:
    """The states of the generators that the whole process shares."""
    of_torch = [torch.get_rng_state()]
    if not device.is_host:
        of_torch.append(torch.cuda.get_rng_state(device.torch))
    return {
        "torch's generator": state_of({"": of_torch}),
        "NumPy's generator": state_of({"": np.random.get_state(legacy=False)}),
        "Python's generator": random.getstate(),
    }


@contextmanager
def _moved_generators(device: Device) -> Iterator[None]:
    """Move each shared generator on for the block, and put it back afterwards.

    Otherwise an encoder that seeds one before it draws would leave it as its last pass did.
    """
    of_numpy, of_python = np.random.get_state(legacy=False), random.getstate()
    try:
        with device.settings():
            torch.rand((), device="cpu")
            torch.rand((), device=device.torch)
            np.random.random()
            random.random()
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
