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
from typing import Any, NamedTuple

import pandas as pd
import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import flower_raco as raco
from flower_raco.analysis import split_parts
from flower_raco.coordinator.rounds import real_values
from flower_raco.core.base.device import Device
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.site.summation import Summation
from flower_raco.inspection.checks import read_checked
from flower_raco.job.planning import make_plan
from simulations.memory import peak_bytes, without_spare_pages
from simulations.runner import Row, Runner, grid, panels
from simulations.speed_cases import CASES, Batch

Step = Callable[[], None]

_MODES = ("hooks", "ghost")
_PLANNED = 2_000


class _Contest(NamedTuple):
    """A case's steps, by who takes them, and what our step was made from."""

    rivals: dict[str, Step]
    job: raco.Job
    source: Any
    micro_batch: int


def run(runner: Runner, names: Sequence[str]) -> pd.DataFrame:
    """Times are never taken from an earlier run."""
    compare = partial(_compare, Device(runner.device).torch, runner.quick)
    table = runner.measure("speed", compare, grid(case=names))
    if "ours_ms" in table:
        _draw(runner, table)
    return table


def _draw(runner: Runner, table: pd.DataFrame) -> None:
    figure, (axes,) = panels(1)
    ratios = table[["plain_ms", "ours_ms", "round_ms"]].div(table["peer_ms"], axis=0)
    ratios.columns = ["not private", "our step", "our round, with messages"]
    ratios.set_axis(table["case"]).plot.bar(ax=axes, rot=0, ylabel="time over Opacus's faster mode")
    axes.axhline(1, color="0.3", lw=1)
    runner.draw("speed", figure)


def _contest(name: str, device: torch.device, quick: bool) -> _Contest:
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
    ours, micro_batch = our_step(job, source, device)
    return _Contest({"ours": ours, **steps}, job, source, min(micro_batch, len(labels)))


def _compare(device: torch.device, quick: bool, case: str) -> Row:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    rivals, job, source, micro_batch = _contest(case, device, quick)
    turn, turns = (1, 1) if quick else (CASES[case].turn, CASES[case].turns)
    trial = milliseconds({mode: rivals[mode] for mode in _MODES}, 1, min(turns, 3), device)
    close = [mode for mode in _MODES if trial[mode] < 2 * min(trial.values())]
    entered = ["ours", *close, "plain"]
    times = milliseconds({who: rivals[who] for who in entered}, turn, turns, device)
    mode = min(close, key=times.__getitem__)
    if quick or device.type == "cuda":
        peaks = _megabytes({who: rivals[who] for who in entered}, device, 1 if quick else 3)
    else:
        peaks = without_spare_pages(partial(_fresh_megabytes, case, entered))
    round_ms = _round_milliseconds(job, source, max(3 * turn, turns + 1), device)
    figures = {
        "times_as_fast": times[mode] / times["ours"],
        "ours_ms": times["ours"],
        "peer_ms": times[mode],
        "plain_ms": times["plain"],
        "round_ms": round_ms,
        "round_over_step": round_ms / times["ours"],
        "micro_batch": micro_batch,
        "ours_mb": peaks["ours"],
        "peer_mb": peaks[mode],
        "leanest_peer_mb": min(peaks[each] for each in close),
        "plain_mb": peaks["plain"],
    }
    return {"peer": f"opacus {mode}", **{name: round(x, 3) for name, x in figures.items()}}


def job_on(data: dict[str, Any], model: Any = None) -> raco.Job:
    """Return a job in which every step takes all the records. The default model is linear."""
    strategy = {
        "name": "adaptive-clipping",
        "steps": _PLANNED,
        "sample_rate": 1.0,
        "learning_rate": 0.01,
    }
    privacy = {"epsilon": 8.0, "delta": 1e-5}
    return raco.Job(data=data, privacy=privacy, strategy=strategy, model=model or {})


def _task(module: nn.Module, batch: Batch, labels: Tensor, classes: int) -> tuple[raco.Job, Any]:
    """A job, and its records. The linear model's are a table."""
    data: dict[str, Any] = {"label": "y", "classes": list(range(classes))}
    if isinstance(module, nn.Linear):
        table = pd.DataFrame(batch["input"].numpy()).add_prefix("x")
        data["columns"] = {name: {"min": -1, "max": 1} for name in table.columns}
        return job_on(data), table.assign(y=labels.numpy())
    arrays = [
        {"column": name, "shape": array.shape[1:]}
        | ({} if array.is_floating_point() else {"vocabulary": int(array.max()) + 1})
        for name, array in batch.items()
    ]
    data["input"] = arrays if len(arrays) > 1 else arrays[0]
    items = [{n: array[at] for n, array in batch.items()} | {"y": y} for at, y in enumerate(labels)]
    return job_on(data, module), items


def our_step(job: raco.Job, source: Any, device: torch.device) -> tuple[Step, int]:
    """Return a function that takes the job's next step, and the size of its micro-batches."""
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
    return step, model.micro_batch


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


def milliseconds(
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
    ends: list[float] = []
    short = job.replace(strategy=job.strategy.model_copy(update={"steps": steps}))
    raco.fit(short, source, device=str(device), progress=lambda *_: ends.append(_now(device)))
    return float(pd.Series(ends[1:-1]).diff().median())


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1000 * time.perf_counter()


def _megabytes(rivals: dict[str, Step], device: torch.device, tries: int) -> dict[str, float]:
    """How far a step raises the memory in use, at its peak."""
    on_gpu = device.type == "cuda"
    return {
        who: statistics.median(peak_bytes(step, on_gpu) for _ in range(tries)) / 1e6
        for who, step in rivals.items()
    }


def _fresh_megabytes(name: str, entered: list[str]) -> dict[str, float]:
    """Build a case again on the CPU, in the process that measures its memory."""
    cpu = torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):
        rivals = _contest(name, cpu, quick=False).rivals
        return _megabytes({who: rivals[who] for who in entered}, cpu, tries=3)
