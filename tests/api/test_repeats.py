"""A record that is given twice is refused before anything is spent, and look-alikes are not."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from flower_raco import DataWarning, Job, UserError, client_app, describe, fit, frontier, tune
from flower_raco.core.privacy.ledger import Budget, Ledger

from by_hand import Coordinator
from helpers import make_sites, quick_job, stop_after, table
from simulated import simulated_tables

JOB = quick_job()
ROWS = table(40).assign(
    score=np.random.default_rng(0).normal(size=40),
    id=np.arange(40) + 10**12,
    seen=pd.date_range("2020-01-01", periods=40),
    visits=[None, *range(39)],
)
SAME = "have the same training records"
ITEMS_JOB = Job.checked(
    {
        "data": {"label": "y", "classes": [0, 1], "input": {"shape": [3]}},
        "privacy": {"epsilon": 1.0, "delta": 1e-5},
        "model": {"kind": "mlp", "hidden": [2]},
        "strategy": {"steps": 1},
    },
    "the job",
)


def items(seed=0):
    inputs = np.random.default_rng(seed).random((20, 3), np.float32)
    return TensorDataset(torch.from_numpy(inputs), torch.arange(20) % 2)


ITEMS = items()


class ByKey:
    """A data set with no length, whose keys are not its items' indices."""

    def __getitem__(self, key):
        return ITEMS[key - 100]


def saved(path, rows=ROWS, **options):
    kind = {".xlsx": "excel", ".parquet": "parquet"}.get(path.suffix, "csv")
    getattr(rows, f"to_{kind}")(path, **options)
    return path


COPIES = {
    "another name": lambda folder: saved(folder / "b.csv", index=False),
    "a saved index": lambda folder: saved(folder / "b.csv.gz", ROWS[::-1], sep=";"),
    "Parquet": lambda folder: saved(folder / "b.parquet", ROWS.sample(frac=1, random_state=0)),
    "Excel": lambda folder: saved(folder / "b.xlsx", index=False),
    "read back": lambda folder: pd.read_csv(saved(folder / "b.csv")),
    "another index and order": lambda _: ROWS.iloc[::-1, ::-1].set_axis(range(100, 140)),
    "polars": lambda _: polars.from_pandas(ROWS),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_a_table_is_no_second_site(tmp_path, copy):
    tables = [saved(tmp_path / "a.csv", index=False), table(40, 1), COPIES[copy](tmp_path)]
    with pytest.raises(UserError, match=f"sites '1' and '3' {SAME}"):
        fit(JOB, tables)


@pytest.mark.parametrize(
    "run",
    [
        fit,
        describe,
        lambda *given, **options: frontier(*given, bounds=[0.1], **options),
        lambda *given, **options: tune(*given, {"strategy.steps": [1, 2]}, **options),
    ],
    ids=["fit", "describe", "frontier", "tune"],
)
def test_the_refusal_comes_before_anything_is_charged(tmp_path, run):
    Ledger.create(path := tmp_path / "ledger", Budget(epsilon=9.0, delta=1e-3)).close()
    with pytest.raises(UserError, match=SAME):
        run(JOB, [ROWS, ROWS.copy()], ledger=path)
    ledger = Ledger(path)
    assert not ledger.statement().charges
    ledger.close()


@pytest.mark.filterwarnings("ignore::flower_raco.DataWarning")
def test_tables_that_are_empty_or_merely_look_alike_are_sites(tmp_path):
    few, empty = ROWS[:2], ROWS[:0]
    tables = [few, few.assign(id=few["id"] + 2), few.iloc[[0, 1, 1]], few[:1], empty, empty]
    tables.append(saved(tmp_path / "a.csv", few.assign(visits=few["visits"].to_numpy()[::-1])))
    for ids in ([1, 2], [3, 4]):
        arrays = {name: few[name].tolist() for name in JOB.data.names}
        np.savez(tmp_path / f"{ids[0]}.npz", **arrays, id=ids, legend=np.zeros(5))
        tables.append(tmp_path / f"{ids[0]}.npz")
    assert fit(JOB, tables).report["sites"] == 9


REPEATING = {
    "a list": Subset(ITEMS, [0, 1, 2, 1]),
    "a negative index": Subset(ITEMS, [0, 19, 2, -1]),
    "a tensor": Subset(ITEMS, torch.tensor([0, 1, 2, 1])),
    "a list of tensors": Subset(ITEMS, list(torch.tensor([0, 1, 2, 1]))),
    "nested": Subset(Subset(ITEMS, np.array([5, 0, 6, 5])), [1, 0, 2, -1]),
    "by key": Subset(ByKey(), [100, 101, 102, 101]),
    "joined": ConcatDataset([Subset(ITEMS, [0, 1]), Subset(ITEMS, range(2, 0, -1))]),
    "joined to itself": Subset(ITEMS + ITEMS, [0, 1, 2, 21]),
}


@pytest.mark.parametrize("kind", REPEATING)
def test_a_data_set_that_reaches_an_item_twice_is_refused(kind):
    with pytest.raises(UserError, match="items 1 and 3 of the data set are one record"):
        fit(ITEMS_JOB, REPEATING[kind], split=2)


@pytest.mark.parametrize(
    "second",
    [Subset(ITEMS, [-11, 10]), ITEMS, Subset(items(), range(9, 20)), Subset(items(), range(10))],
    ids=["one item", "the whole", "loaded anew", "a copy"],
)
def test_sites_that_share_an_item_are_refused(second):
    with pytest.raises(UserError, match=SAME):
        fit(ITEMS_JOB, [Subset(ITEMS, range(10)), second])


def test_data_sets_that_reach_each_item_once_are_sites():
    twin = items()
    twin.tensors[0][-1] = 0  # Another data set, though most of its items look alike.
    unique = Subset(Subset(ITEMS, [0, 0, 1]), [1, 2])
    sites = [unique, Subset(items(), [2, 3]) + items(1), Subset(twin, [0, 1, 2])]
    assert fit(ITEMS_JOB, [*sites, Subset(ByKey(), [110, 111])]).report["sites"] == 4


def test_a_persons_items_may_repeat_since_they_weigh_one_together():
    people = [(*ITEMS[at], {"id": at}) for at in range(20)]
    exact = ITEMS_JOB.replace(
        data=ITEMS_JOB.data.model_copy(update={"person": "id"}),
        privacy={"epsilon": float("inf"), "delta": 1e-5},
    )
    assert fit(exact, Subset(people, [0, 1, 1, 1])).report["records"] == pytest.approx(2, abs=0.01)


def test_held_out_records_may_not_repeat_either():
    with pytest.raises(UserError, match=r"same held-out records.* the very same file or object"):
        fit(JOB, [table(40, 1), table(40, 2)], held_out=[ROWS, ROWS.copy()])
    with pytest.raises(UserError, match="in the held-out data, items 1 and 3"):
        fit(ITEMS_JOB, items(1), held_out=REPEATING["a list"])


def test_flowers_simulation_refuses_overlapping_partitions():
    def load_partition(at, _):
        return Subset(items(), range(9 * at, 9 * at + 10))

    owner_tables, simulator = simulated_tables(ITEMS_JOB, {}, load_partition=load_partition)
    with pytest.raises(UserError, match=SAME):
        owner_tables.stores(simulator)


def test_a_real_site_refuses_a_loader_that_repeats_an_item(tmp_path):
    paths = make_sites(tmp_path, {"a": table(0)})

    def invited(dataset):
        app = client_app(lambda _: dataset, {"kind": "mlp", "hidden": [2]})
        return Coordinator(paths, ITEMS_JOB, app=app).invite()

    assert invited(REPEATING["nested"]) == "DATA"
    assert "items 1 and 3" in paths["a"].with_name("site.log").read_text()
    assert not isinstance(invited(Subset(ITEMS, [0, 1, 99])), str)


def test_a_stopped_run_that_is_paid_for_resumes_with_a_warning(tmp_path):
    tables = [ROWS, ROWS.copy()]
    with (
        patch.multiple(
            "flower_raco.simulation.tables",
            find_identical_tables=lambda *_: None,
            find_overlapping_datasets=lambda *_: None,
        ),
        pytest.raises(KeyboardInterrupt),
    ):
        fit(JOB, tables, out=tmp_path, progress=stop_after(2))
    with pytest.warns(DataWarning, match=f"protected less.*{SAME}"):
        assert fit(JOB, tables, out=tmp_path, resume=True).report["epsilon"] == 1
