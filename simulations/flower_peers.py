"""A logistic regression trained by Flower's own strategies, as peers.

Each runs Flower's real strategy against a ClientApp, on a grid in this process.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from flwr.serverapp import (
    GaussianPrivacyEvent,
    NeighboringRelation,
    PrivacyConfig,
    RdpAccountant,
    SamplingMethod,
)
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
    FedAvgM,
    Strategy,
)
from flwr.supercore.task_identity import TaskIdentity
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from scipy.optimize import brentq
from torch import nn

from flower_raco.transport.in_process import InProcessGrid
from simulations.dp_sgd import noise_multiplier

EPSILON, DELTA = 1.0, 1e-5
_MOMENTUM = 0.9
"""The momentum of a site's own steps."""

Site = tuple[torch.Tensor, torch.Tensor]
"""A site's features and labels."""


class Settings(NamedTuple):
    rounds: int
    learning_rate: float
    clip: float | None = None
    """The norm to which Flower's wrapper clips a site's update, or Opacus a record's gradient."""
    local_steps: int = 10
    """A site's steps in each round. Together they take one epoch, on average."""
    server_momentum: float = 0.0
    """The momentum of Flower's FedAvgM, or 0 for plain FedAvg."""

    def __str__(self) -> str:
        clip = f", clip {self.clip:g}" if self.clip else ""
        local = f"local steps {self.local_steps}, server momentum {self.server_momentum:g}"
        return f"rounds {self.rounds}, rate {self.learning_rate:.2g}{clip}, {local}"


@dataclass(frozen=True)
class Peer:
    protects: str
    grid: Sequence[Settings]
    has_wrapper: bool = False
    has_opacus: bool = False


_AGAINST_DRIFT = list(product((3, 10), (0.0, 0.7)))
"""The local steps and server momenta to try. Fewer steps and some momentum suit skewed sites."""

PEERS = {
    "FedAvg": Peer(
        "nothing",
        [
            Settings(20, rate, None, *more)
            for rate in (0.1, 0.3, 1.0, 3.0)
            for more in _AGAINST_DRIFT
        ],
    ),
    "Flower's DP wrapper": Peer(
        "each site, from all but the server",
        [Settings(*each) for each in product((1, 5, 20), (0.1, 1.0, 3.0), (0.01, 0.03, 0.1, 0.3))],
        has_wrapper=True,
    ),
    "Opacus and FedAvg": Peer(
        "each record, from everyone",
        [
            Settings(20, step / clip, clip, *more)
            for clip, step, more in product((1.0, 2.5), (0.3, 1.0, 3.0, 10.0), _AGAINST_DRIFT)
        ],
        has_opacus=True,
    ),
}


def trained_layer(
    peer: Peer, settings: Settings, sites: Sequence[Site], seed: int, mod: Mod
) -> nn.Linear:
    """Train from zero, with `mod` around each site's handler. A site without rows stays out."""
    sites = [site for site in sites if len(site[0])]
    layer, generator = nn.Linear(sites[0][0].shape[1], 1), torch.Generator().manual_seed(seed)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    app = ClientApp(mods=[mod])
    app.train()(_handler(peer, settings, sites, generator))
    np.random.seed(seed)  # The wrapper draws its noise from NumPy's global generator.
    with _as_a_quiet_server():
        everyone: dict[str, Any] = {
            "fraction_evaluate": 0,
            "min_train_nodes": 1,
            "min_available_nodes": 1,
        }
        strategy: Strategy = FedAvg(**everyone)
        if settings.server_momentum:
            strategy = FedAvgM(**everyone, server_momentum=settings.server_momentum)
        if peer.has_wrapper:
            strategy = _wrapped(strategy, settings, len(sites))
        grid = InProcessGrid(app, len(sites))
        result = strategy.start(grid, ArrayRecord(layer.state_dict()), settings.rounds)
    layer.load_state_dict(result.arrays.to_torch_state_dict())
    return layer


def _handler(
    peer: Peer, settings: Settings, sites: Sequence[Site], generator: torch.Generator
) -> Callable[[Message, Context], Message]:
    sample_rate = 1 / settings.local_steps

    def train(message: Message, context: Context) -> Message:
        features, labels = sites[int(context.node_config["partition-id"])]
        layer = nn.Linear(features.shape[1], 1)
        layer.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        model: nn.Module = layer
        optimizer: torch.optim.Optimizer
        optimizer = torch.optim.SGD(layer.parameters(), settings.learning_rate, _MOMENTUM)
        if peer.has_opacus:
            steps = settings.rounds * settings.local_steps
            model = GradSampleModule(layer)
            optimizer = DPOptimizer(
                optimizer,
                noise_multiplier=noise_multiplier(EPSILON, DELTA, sample_rate, steps),
                max_grad_norm=settings.clip,
                expected_batch_size=max(round(sample_rate * len(labels)), 1),
                generator=generator,
            )
        for _ in range(settings.local_steps):
            is_drawn = torch.rand(len(labels), generator=generator) < sample_rate
            logits = model(features[is_drawn])[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[is_drawn])
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        # The wrapper's accountant requires equal weights. The others send their exact sizes.
        metrics = MetricRecord({"num-examples": 1 if peer.has_wrapper else len(labels)})
        content = RecordDict({"arrays": ArrayRecord(layer.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return train


def _wrapped(strategy: Strategy, settings: Settings, sites: int) -> Strategy:
    """Flower's wrapper, with the least noise for which Flower's accountant gives `EPSILON`."""
    relation, sampling = NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.NO_AMPLIFICATION
    config = PrivacyConfig(DELTA, sites, relation, sampling)

    def excess(multiplier: float) -> float:
        accountant = RdpAccountant(config)
        accountant.compose(GaussianPrivacyEvent(multiplier, sites, sites), settings.rounds)
        return accountant.get_epsilon(DELTA) - EPSILON

    assert settings.clip
    return DifferentialPrivacyServerSideFixedClipping(
        strategy, brentq(excess, 1, 100), settings.clip, sites, accountant=RdpAccountant(config)
    )


@contextmanager
def _as_a_quiet_server() -> Iterator[None]:
    """Give this process the identity that Flower's messages need, and silence Flower's log."""
    identity = patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1)
    with identity, patch.object(logging.getLogger("flwr"), "disabled", True):
        yield
