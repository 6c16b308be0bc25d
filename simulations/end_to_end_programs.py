"""The programs that `end_to_end` times, each from the start of its process to a trained model.

Each function imports what it needs itself, so that no program pays for another's libraries. Run
one with `python -m simulations.end_to_end_programs JSON`, where the JSON holds `train`'s arguments.
"""

import json
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn

EPSILON, DELTA = 1.0, 1e-5
_CLIP = 1.0
_MOMENTUM = 0.9
_PIXEL_MEAN, _PIXEL_DEVIATION = 0.13, 0.31
"""MNIST's well-known moments, which both programs treat as public."""


class Settings(NamedTuple):
    """The settings of DP-SGD that are tuned."""

    epochs: float
    batch: int
    learning_rate: float

    def sampling(self, rows: int) -> tuple[float, int]:
        """Return the sample rate and the number of steps for a data set of `rows` records."""
        return self.batch / rows, round(self.epochs * rows / self.batch)


def small_cnn() -> "nn.Module":
    """The network for MNIST that `speed` times too."""
    from torch import nn

    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=3), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def _read_images(file: Path) -> tuple["Tensor", "Tensor"]:
    import numpy as np
    import torch

    with np.load(file) as arrays:
        pixels, labels = torch.from_numpy(arrays["pixels"]), torch.from_numpy(arrays["labels"])
    return (pixels / 255 - _PIXEL_MEAN) / _PIXEL_DEVIATION, labels.long()


def _read_table(file: Path) -> tuple["Tensor", "Tensor"]:
    """Encode a table by the job's public ranges and categories, as a user of Opacus would."""
    import numpy as np
    import pandas as pd
    import torch

    data, rows = tomllib.loads(file.with_name("job.toml").read_text())["data"], pd.read_csv(file)
    features = []
    for name, column in data["columns"].items():
        if not column.get("feature", True):
            continue
        if "categories" in column:
            codes = pd.Index(column["categories"]).get_indexer(pd.Index(rows[name]))
            features.append(codes[:, None] == np.arange(len(column["categories"])))
        else:
            scaled = (rows[name] - column["min"]) / (column["max"] - column["min"])
            features.append(2 * scaled.clip(0, 1).to_numpy()[:, None] - 1)
    labels = (rows[data["label"]] == data["classes"][1]).to_numpy()
    return torch.from_numpy(np.hstack(features, dtype=np.float32)), torch.tensor(labels).long()


_Tester = Callable[[Path], float]
"""Gives a trained model's accuracy on a file."""


def _ours(file: Path, settings: Settings | None) -> _Tester:
    """Train with `fit`, and with all its defaults if there are no settings."""
    from flower_raco import fit

    if file.suffix == ".csv":
        run = fit(file.with_name("job.toml"), file, device="cpu")
        return lambda test: float(run.evaluate(test)["accuracy"]["estimate"])

    from torch.utils.data import TensorDataset

    records = TensorDataset(*_read_images(file))
    job: dict[str, Any] = {
        "data": {"label": "digit", "classes": list(range(10)), "input": {"shape": [1, 28, 28]}},
        "privacy": {"epsilon": EPSILON, "delta": DELTA},
    }
    if settings:
        sample_rate, steps = settings.sampling(len(records))
        job["strategy"] = {
            "name": "adaptive-clipping",
            "clipping": "constant",
            "clip": _CLIP,
            "schedule": "constant",
            "momentum": _MOMENTUM,
            "learning_rate": settings.learning_rate,
            "sample_rate": sample_rate,
            "steps": steps,
        }
    run = fit(job, records, model=small_cnn(), device="cpu")
    return lambda test: float(
        run.evaluate(TensorDataset(*_read_images(test)))["accuracy"]["estimate"]
    )


def _opacus(file: Path, settings: Settings | None) -> _Tester:
    """Train with Opacus's hooks, and draw its batches faster than its own loader does."""
    import torch
    from opacus import GradSampleModule
    from opacus.accountants.utils import get_noise_multiplier
    from opacus.optimizers import DPOptimizer
    from torch import nn

    assert settings, "Opacus has no default settings"
    read = _read_table if file.suffix == ".csv" else _read_images
    inputs, labels = read(file)
    module = nn.Linear(inputs.shape[1], 2) if read is _read_table else small_cnn()
    sample_rate, steps = settings.sampling(len(inputs))
    noise_multiplier = get_noise_multiplier(
        target_epsilon=EPSILON,
        target_delta=DELTA,
        sample_rate=sample_rate,
        steps=steps,
        # The tighter accountant takes a second longer, which is more than the table's steps take.
        accountant="rdp" if read is _read_table else "prv",
    )
    model = GradSampleModule(module)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), settings.learning_rate, _MOMENTUM, nesterov=True),
        noise_multiplier=noise_multiplier,
        max_grad_norm=_CLIP,
        expected_batch_size=settings.batch,
    )
    for _ in range(steps):
        drawn = (torch.rand(len(inputs)) < sample_rate).nonzero()[:, 0]
        logits = model(inputs.index_select(0, drawn))
        torch.autograd.backward(nn.functional.cross_entropy(logits, labels[drawn]))
        optimizer.step()
        optimizer.zero_grad()

    def accuracy(test: Path) -> float:
        inputs, labels = read(test)
        with torch.no_grad():
            return float((module.eval()(inputs).argmax(1) == labels).double().mean())

    return accuracy


PROGRAMS = {"ours": _ours, "opacus": _opacus}


def train(program: str, training: str, test: str, settings: list[Any] | None) -> dict[str, float]:
    """Train a model, and then test it.

    Args:
        program: A key of `PROGRAMS`.
        training: The file to train on: a CSV file beside its job.toml, or an .npz file of images.
        test: The file to test on.
        settings: The fields of `Settings`, or None for our defaults.

    Returns:
        The clock's time when the model was trained, and the model's accuracy.
    """
    tester = PROGRAMS[program](Path(training), Settings(*settings) if settings else None)
    return {"trained_at": time.time(), "accuracy": tester(Path(test))}


if __name__ == "__main__":
    print(json.dumps(train(**json.loads(sys.argv[1]))))
