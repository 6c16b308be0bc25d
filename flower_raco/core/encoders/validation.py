"""Tests on synthetic inputs whether an encoder's embedding depends on its own input alone.

A network that is being trained may use dropout, because it can be seeded identically for every
record. An encoder may not draw random numbers, because its threads share the generators: one
input's draws would depend on the inputs before it. Since the threads also share the encoder, an
encoder must not write to its own attributes, even in a way that would be harmless with a single
thread.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from flower_raco.core.base.device import Device, unless_failing, unless_record_is_bad
from flower_raco.core.base.model_state import State, fingerprint, first_change, state_of


def validate_encoder(
    parts: Mapping[str, object],
    embed: Callable[[bytes], NDArray[np.float32] | None],
    probes: Sequence[bytes],
    extra_passes: Iterable[Callable[[], object]],
    device: Device,
) -> tuple[str | None, bytes]:
    """Test whether an encoder draws random numbers or remembers earlier inputs. This is no proof.

    Args:
        parts: The objects that must not change, such as the model, by name. They must have run
            once, so that anything they create on first use already exists.
        embed: Returns an input's embedding, or None if the encoder cannot embed that input.
        probes: Synthetic texts or images, from small to large. The first must be known to work.
        extra_passes: Functions that run the model on further inputs. They may fail, but must not
            change the model.
        device: Where the encoder computes.

    Returns:
        A pair. The first item is the fault that was found, as a phrase for an error message, or
        None. The second is the largest probe that was embedded: after a later failure, embedding it
        again is the best test of whether the machine has run out of memory.

    Raises:
        Exception: Any error of the machine itself, as opposed to one that a probe causes.
    """
    state, known_good, results = state_of(parts), probes[0], []

    def state_fault() -> str | None:
        name = first_change(state, state_of(parts))
        return name and f"it remembers earlier inputs or draws random numbers, as {name!r} changes"

    for probe in probes:
        with _advanced_generators(device):
            generators = _generator_states(device)
            try:
                embedding = embed(probe)
            except Exception:  # Unless the probe has broken the encoder, the machine is at fault.
                if not state_fault():
                    raise
                embedding = None
            drawn = first_change(generators, _generator_states(device))
        fault = f"it draws random numbers in eval mode, from {drawn}" if drawn else state_fault()
        if fault:
            return fault, known_good
        results.append(fingerprint(embedding))
        if embedding is not None:
            known_good = probe
    for extra_pass in extra_passes:
        with torch.no_grad():
            if unless_failing(extra_pass) is None and not state_fault():
                # If it was the machine that failed, the pass has not been tested yet.
                unless_record_is_bad(extra_pass, partial(embed, known_good))
        if fault := state_fault():
            return fault, known_good
    # In reverse order, each probe comes after a different input than it did the first time.
    if [fingerprint(embed(probe)) for probe in reversed(probes)] == results[::-1]:
        return None, known_good
    fault = "it draws random numbers or remembers earlier inputs, as one input gave two results"
    return fault, known_good


def _generator_states(device: Device) -> State:
    """Return a comparable state of each global random generator, under its name for messages."""
    on_gpu = None if device.is_host else torch.cuda.get_rng_state(device.torch)
    return {
        "torch's generator": state_of({"cpu": torch.get_rng_state(), "gpu": on_gpu}),
        "NumPy's generator": state_of({"": np.random.get_state(legacy=False)}),
        "Python's generator": random.getstate(),
    }


@contextmanager
def _advanced_generators(device: Device) -> Iterator[None]:
    """Draw one number from each global generator, and restore them all after the block.

    This exposes an encoder that seeds a generator before it draws. Such an encoder would otherwise
    leave the generator in the same state as its previous pass did.
    """
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    try:
        with device.settings():
            torch.rand((), device="cpu")
            torch.rand((), device=device.torch)
            np.random.random()
            random.random()
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
