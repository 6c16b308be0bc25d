"""A whole private step beside Opacus's and a non-private one, on the same model and batch.

Our step is all that a site and the server compute in a round of `adaptive-clipping`: the clipped
sum, the clip count, the histogram, secret noise, the update and the history. No public call stops
there, so this module reaches into the package. Our round is a round of `fit`, which adds the
messages, their checks and the ledger. Opacus is handed its batch, and draws ordinary noise.
"""

import copy
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import flower_raco as raco
from flower_raco.analysis import split_parts
from flower_raco.coordinator.rounds import real_values
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.site.summation import Summation
from flower_raco.inspection.checks import read_checked
from flower_raco.job.planning import make_plan
from simulations.memory import peak_bytes, without_spare_pages
from simulations.runner import Runner, panels, tracked
from simulations.speed_cases import CASES, Batch

Step = Callable[[], None]

_MODES = ("hooks", "ghost")
_PLANNED = 2_000


def run(runner: Runner, names: Sequence[str]) -> pd.DataFrame:
    """Times are never taken from an earlier run."""
    auto = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(auto if runner.device == "auto" else runner.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise raco.UserError("torch sees no GPU")
    if device.index is not None:
        torch.cuda.set_device(device)
    with warnings.catch_warnings(action="ignore"):
        rows = [_compare(name, device, runner.quick) for name in tracked(names, "speed")]
    table = runner.write("speed", pd.DataFrame(rows))
    figure, (axes,) = panels(1)
    ratios = table[["plain_ms", "ours_ms", "round_ms"]].div(table["peer_ms"], axis=0)
    ratios.columns = ["not private", "our step", "our round, with messages"]
    ratios.set_axis(table["case"]).plot.bar(ax=axes, rot=0, ylabel="time over Opacus's faster mode")
    axes.axhline(1, color="0.3", lw=1)
    runner.draw("speed", figure)
    return table


def _rivals(name: str, device: torch.device, quick: bool) -> tuple[dict[str, Step], raco.Job, Any]:
    case = CASES[name]
    size = case.gpu_batch if device.type == "cuda" and case.gpu_batch else case.batch
    torch.manual_seed(0)
    module, labels = case.make(quick), torch.randint(case.classes, (8 if quick else size,))
    batch = case.inputs(len(labels))
    job, source = _task(module, batch, labels, case.classes)
    steps = {
        mode or "plain": _torch_step(module, batch, labels, device, mode)
        for mode in (*_MODES, None)
    }
    return {"ours": _our_step(job, source, device), **steps}, job, source


def _compare(name: str, device: torch.device, quick: bool) -> dict[str, object]:
    rivals, job, source = _rivals(name, device, quick)
    turn, turns = (1, 1) if quick else (CASES[name].turn, CASES[name].turns)
    trial = _milliseconds({mode: rivals[mode] for mode in _MODES}, 1, min(turns, 3), device)
    close = [mode for mode in _MODES if trial[mode] < 2 * min(trial.values())]
    entered = ["ours", *close, "plain"]
    times = _milliseconds({who: rivals[who] for who in entered}, turn, turns, device)
    mode = min(close, key=times.__getitem__)
    measure = partial(_megabytes, name, device, quick, entered)
    peaks = measure() if quick or device.type == "cuda" else without_spare_pages(measure)
    figures = {
        "ours_ms": times["ours"],
        "peer_ms": times[mode],
        "plain_ms": times["plain"],
        "round_ms": _round_milliseconds(job, source, 3 * turn, device),
        "ours_mb": peaks["ours"],
        "peer_mb": peaks[mode],
        "leanest_peer_mb": min(peaks[each] for each in close),
        "plain_mb": peaks["plain"],
    }
    figures = {"times_as_fast": times[mode] / times["ours"], **figures}
    return {"case": name, "peer": f"opacus {mode}", **{k: round(v, 3) for k, v in figures.items()}}


def _job(data: dict[str, Any], steps: int) -> dict[str, Any]:
    strategy = {
        "name": "adaptive-clipping",
        "steps": steps,
        "sample_rate": 1.0,
        "learning_rate": 0.01,
    }
    return {"data": data, "privacy": {"epsilon": 8.0, "delta": 1e-5}, "strategy": strategy}


def _task(module: nn.Module, batch: Batch, labels: Tensor, classes: int) -> tuple[raco.Job, Any]:
    """A job, and its records. The linear model's are a table."""
    data: dict[str, Any] = {"label": "y", "classes": list(range(classes))}
    if isinstance(module, nn.Linear):
        table = pd.DataFrame(batch["input"].numpy()).add_prefix("x")
        data["columns"] = {name: {"min": -1, "max": 1} for name in table.columns}
        return raco.Job(**_job(data, _PLANNED)), table.assign(y=labels.numpy())
    arrays = [
        {"column": name, "shape": array.shape[1:]}
        | ({} if array.is_floating_point() else {"vocabulary": int(array.max()) + 1})
        for name, array in batch.items()
    ]
    data["input"] = arrays if len(arrays) > 1 else arrays[0]
    items = [{n: array[at] for n, array in batch.items()} | {"y": y} for at, y in enumerate(labels)]
    return raco.Job(**_job(data, _PLANNED), model=module), items


def _our_step(job: raco.Job, source: Any, device: torch.device) -> Step:
    model = job.model.build(job.data, str(device))
    plan = make_plan(job, 1, model)
    summation = Summation(read_checked(source, job.data).records(), model, plan, plan.strata, "1")
    algorithm = raco.AdaptiveClipping.from_job(job).algorithm(plan, [], model.initial())
    rounds = iter(range(1, plan.rounds))

    def step() -> None:
        release = plan.release_in(number := next(rounds))
        broadcast = algorithm.broadcast(release)
        steps = summation.noisy_sums(release, broadcast, plan.site_share, Randomness.for_use(None))
        vector = real_values(steps, plan, release, plan.site_share)
        algorithm.update(release, split_parts(vector, plan, release), number)

    step()  # The first round is a survey.
    return step


def _torch_step(
    module: nn.Module, batch: Batch, labels: Tensor, device: torch.device, mode: str | None
) -> Step:
    """Opacus in one of its modes, or no privacy at all."""
    model, labels = copy.deepcopy(module).to(device), labels.to(device)
    given = {name: array.to(device) for name, array in batch.items()}
    if "input_ids" in given:  # Opacus needs every layer's input to have a row for each record.
        places = torch.arange(given["input_ids"].shape[1], device=device)
        given["position_ids"] = places.repeat(len(labels), 1)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, loss = torch.optim.SGD(trained, lr=0.01), nn.CrossEntropyLoss()
    if mode:
        model, optimizer, *rest = PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            criterion=loss,
            data_loader=DataLoader(TensorDataset(labels), len(labels)),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        loss = rest[0] if mode == "ghost" else loss

    def step() -> None:
        logits = model(given["input"]) if "input" in given else model(**given).logits
        loss(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _milliseconds(
    rivals: dict[str, Step], turn: int, turns: int, device: torch.device
) -> dict[str, float]:
    """Each rival's median. They take turns, so that a busy spell falls on all of them."""
    taken: dict[str, list[float]] = {who: [] for who in rivals}
    for _, (who, step) in product(range(turns), rivals.items()):
        for _ in range(turn):
            start = _now(device)
            step()
            taken[who].append(_now(device) - start)
    return {who: statistics.median(each) for who, each in taken.items()}


def _round_milliseconds(job: raco.Job, source: Any, steps: int, device: torch.device) -> float:
    number_format: list[float] = []
    short = job.replace(strategy=job.strategy.model_copy(update={"steps": steps}))
    raco.fit(
        short, source, device=str(device), progress=lambda *_: number_format.append(_now(device))
    )
    return float(pd.Series(number_format[1:-1]).diff().median())


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1000 * time.perf_counter()


def _megabytes(
    name: str, device: torch.device, quick: bool, entered: list[str]
) -> dict[str, float]:
    """How far a step raises the memory in use, at its peak."""
    with warnings.catch_warnings(action="ignore"):
        rivals, on_gpu = _rivals(name, device, quick)[0], device.type == "cuda"
        peaks = {
            who: [peak_bytes(rivals[who], on_gpu) for _ in range(1 if quick else 3)]
            for who in entered
        }
    return {who: statistics.median(each) / 1e6 for who, each in peaks.items()}
