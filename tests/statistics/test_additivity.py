"""The sums over a site's records and one person more, less those without, are that person's own.

This runs over the registry, so a new statistic is in it at once. Records go through a site's own
reader, and the sums must agree to the last bit. Each statistic must also declare the arguments that
it reads from a request, since a site checks only declared ones.
"""

import csv
import gzip
import io
from datetime import datetime
from functools import cache

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from torch import nn

from flower_raco.audit.canary import canaries
from flower_raco.audit.threshold import on_thresholds
from flower_raco.core.base import exact
from flower_raco.core.models.choice import ModelChoice
from flower_raco.core.models.interactions import Interactions
from flower_raco.core.privacy.plan import Plan
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.privacy.refusal import Refusal
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.protocol import read_broadcast
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.snapshots import Snapshots
from flower_raco.core.site.summation import Summation
from flower_raco.core.spec.clusters import forms_text
from flower_raco.core.spec.schema import Schema
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.core.statistics.clusters import forms_shape
from flower_raco.core.statistics.columns import EDGES, ColumnStatistic, numeric_indices
from flower_raco.core.statistics.registry import STATISTICS
from flower_raco.wildcards import expanded

from networks import NETWORKS, Made, branching, partly_without_gradient

NUMBERS = [f"x{at}" for at in range(6)]
NAMES = ["y", "id", "group", *NUMBERS]
GROUP = {"categories": ["1", "True", "a"]}
TABLE = {"group": GROUP, **{n: {"min": -2, "max": 2} for n in NUMBERS[1:]}}
TABLE["x0"] = {"min": -2, "max": 2, "scale": "log"}
RECODED = TABLE | {
    "band": {"from": "x1", "bands": [-0.7, 0.5]},
    "gathered": {"from": "group", "categories": {"one": [1, "a"], "rest": "*"}},
}
CODES = {"a": ["a*"], "b": ["b"], "digit": [{"min": 0, "max": 9}], "late": {"min": "t", "max": "z"}}
KINDS = {
    "group": GROUP,
    "x0": {"min": -2, "max": 2, "special": [0.3, 1, 1e300], "unit": "%"},
    "x1": {"min": -2, "max": 2, "special": [0, 2], "unit": "hours"},
    "x2": {"any_of": CODES, "separator": ";", "at_most": 2},
    "x3": {"min": "2019-01-01", "max": "2021-01-01", "special": ["2020-01-01"]},
    "x4": {"min": -2, "max": 2},
    "x5": {"min": -2, "max": 2},
    "codes": {"from": "group", "categories": CODES},
}
KINDS = expanded({"columns": KINDS})["columns"]
"""Special values, units, a list, dates and ranges of codes."""
WITH_KINDS = {"columns": KINDS, "date_format": "%Y%m%d"}
PAIRS = {"additive": True, "interactions": 9}
WEIGHTED = {
    "columns": {n: c for n, c in TABLE.items() if n != "x5"},
    "weight": {"column": "x5", "max": 0.9},
}
"""Weights that are ordinary, past their max, negative, infinite, blank or unreadable."""
COSTS = {"columns": TABLE, "costs": [[0, 1, 1e6], [3, 0, 0], [7, 1, -2]]}
SEARCH = {"columns": TABLE, "with_indicators": True}
SEGMENT = {"clusters": 4, "rank": 1, "columns": TABLE, "queries": [{}]}
SEGMENT["forms"] = forms_text(np.random.default_rng(0).normal(size=(4, 2, 17)))
"""A group column of clusters, which a site computes as it encodes its table."""
ARRAYS = {"columns": {"group": GROUP}, "input": {"shape": [6]}}
GROUPS = {"group": GROUP | {"feature": False}}
SCORES = {"columns": GROUPS, "external": {"scores": ["x0"], "threshold": 0.3}}
OUTPUTS = {"columns": GROUPS, "external": {"scores": ["x0", "x2", "x3"], "predictions": "group"}}
"""An external model's outputs. Many rows have a number that is no probability, and are unused."""
COMMON = [0, "common", 1, 0.3, -0.7, 0.11, 0.9, -0.13, 0.57]
"""Many rows are this one, and the broadcasts put it on a threshold."""
ODD = [None, True, 1, 1.0, "", "a\0b", '"', '"a', 'a"b"', "1,5", float("nan"), 1e300, "1e999"]
ODD += [datetime(2020, 1, 1), -0.0, "TRUE", "a", "a\n0,new,a,1,1,1,1,1,1\nb"]
ODD_OF_KINDS = [
    "a;b;1;x",
    "a;a;a1",
    ";",
    "['b', 'a', 7]",
    "0.3%",
    "-1:30",
    "0h",
    20200101,
    20201231.0,
]
FULLEST = [
    [0, "new", "a", "9%", "9 days", "a;b;1;x;a", "2021-01-01", 2, -2],
    [0, "new", "a", "0.3%", "0:00", "x;1;b;a", "2020-01-01", 2, -2],
]
"""Rows of `KINDS` with a list past its cap, and with extreme amounts or else special values."""


def dense():
    return nn.Sequential(nn.LazyLinear(9), nn.Sigmoid(), nn.Dropout(0.2), nn.Linear(9, 3))


def sequence():
    layers = nn.Linear(3, 24), nn.GELU(), nn.Linear(24, 24), nn.Flatten(), nn.Linear(48, 3)
    return nn.Sequential(nn.Unflatten(1, (2, 3)), *layers)


def reused():
    layer = nn.Linear(5, 5)
    return nn.Sequential(nn.LazyLinear(5), layer, nn.Softplus(), layer, nn.Linear(5, 3))


def untraceable():
    return Made(partly_without_gradient, first=nn.LazyLinear(5), last=nn.Linear(5, 3))


def recurrent():
    """No rule lifts its recurrent layer to a batch, so that one layer goes a record at a time."""

    def step(m, x):
        return m.last(m.recurrent(m.first(x.view(len(x), 2, 3)))[0][:, -1])

    layers = {"first": nn.Linear(3, 16), "last": nn.Linear(16, 3)}
    return Made(step, recurrent=nn.LSTM(16, 16, 2, batch_first=True, dropout=0.2), **layers)


def odd_shapes():
    """Every kernel that needs padding gets rows whose length is no multiple of four."""
    images = nn.Unflatten(1, (3, 7, 7)), nn.Conv2d(3, 5, 3), nn.GroupNorm(1, 5), nn.Flatten(2)
    attention = nn.Linear(25, 10), nn.TransformerEncoderLayer(10, 2, 50, 0.0, batch_first=True)
    return nn.Sequential(nn.Linear(6, 147), *images, *attention, nn.Flatten(), nn.Linear(50, 3))


def wide():
    """At 512 records a batch, its middle layer runs as a convolution and is summed in bytes."""
    return nn.Sequential(
        nn.Linear(6, 99), nn.ReLU(), nn.Linear(99, 97), nn.ReLU(), nn.Linear(97, 3)
    )


def looking_up():
    """It fails on a record whose numbers are no tokens of its table."""
    network = NETWORKS["first token"][2]()
    return Made(lambda m, x: m.network((3 * x[:, :5].abs()).long()), network=network)


def branches():
    def step(m, x):
        return torch.cat([branching(m, row[None]) for row in x])

    return Made(step, first=nn.Linear(6, 3), last=nn.Linear(6, 3))


MODELS = {
    "two classes": ({"classes": [0, 1], "columns": TABLE}, None, None),
    "ten classes": ({"classes": list(range(10)), "columns": TABLE}, None, None),
    "people": ({"classes": [0, 1], "columns": TABLE, "person": "id"}, None, None),
    "additive": ({"classes": [0, 1, 2], "columns": TABLE, "additive": True}, None, None),
    "pairs": ({"classes": [0, 1, 2], "columns": TABLE, "person": "id", **PAIRS}, None, None),
    "kinds, pairs": (
        {"classes": [0, 1], **WITH_KINDS, "with_indicators": True, **PAIRS},
        None,
        None,
    ),
    "regression": ({"range": [0, 9], "columns": TABLE}, None, None),
    "query": ({"classes": {"0": [0], "1": "*"}, "columns": RECODED, "for_query": True}, None, None),
    "query of people": (
        {"classes": [0, 1, 2], "columns": TABLE, "person": "id", "for_query": True},
        None,
        None,
    ),
    "kinds": ({"classes": [0, 1], **WITH_KINDS, "with_indicators": True}, None, None),
    "kinds, additive": ({"range": [0, 9], **WITH_KINDS, "additive": True}, None, None),
    "query of kinds": ({"classes": [0, 1], **WITH_KINDS, "for_query": True}, None, None),
    "centres": (
        {"classes": [0, 1], **SEARCH, "cluster_search": {"candidates": 6, "rank": 0}},
        None,
        None,
    ),
    "subspaces of people": (
        {
            "classes": [0, 1, 2],
            "person": "id",
            **SEARCH,
            "cluster_search": {"candidates": 3, "rank": 2},
        },
        None,
        None,
    ),
    "segments": ({"classes": [0, 1], "columns": TABLE | {"segment": SEGMENT}}, None, None),
    "weighted": ({"classes": [0, 1], **WEIGHTED}, None, None),
    "weighted people": ({"classes": [0, 1, 2], "person": "id", **WEIGHTED, **PAIRS}, None, None),
    "weighted regression": ({"range": [0, 9], **WEIGHTED}, None, None),
    "weighted, layered": ({"classes": [0, 1, 2], **WEIGHTED}, dense, "Layered"),
    "costs": ({"classes": [0, 1, 2], **COSTS}, None, None),
    "costs, layered": ({"classes": [0, 1, 2], "person": "id", **COSTS}, dense, "Layered"),
    "external": ({"classes": [0, 1], **SCORES}, None, None),
    "external, people": ({"classes": [0, 1, "True"], "person": "id", **OUTPUTS}, None, None),
    "external, no labels": ({"classes": [0, 1], "labelled": False, **SCORES}, None, None),
    "layered": ({"classes": [0, 1, 2], "columns": TABLE, "person": "id"}, dense, "Layered"),
    "layered, by position": ({"classes": [0, 1, 2], **ARRAYS}, sequence, "Layered"),
    "layered, copied": ({"classes": [0, 1, 2], "columns": TABLE}, reused, "Layered"),
    "layered, tokens": ({"classes": [0, 1, 2], **ARRAYS}, looking_up, "Layered"),
    "layered, recurrent": ({"classes": [0, 1, 2], **ARRAYS}, recurrent, "Layered"),
    "layered, odd shapes": ({"classes": [0, 1, 2], **ARRAYS}, odd_shapes, "Layered"),
    "layered, wide": ({"classes": [0, 1, 2], **ARRAYS}, wide, "Layered"),
    "vectorised": ({"classes": [0, 1, 2], "columns": TABLE}, untraceable, "Vectorised"),
    "one by one": ({"classes": [0, 1, 2], **ARRAYS}, branches, "OneByOne"),
}
"""For each: its schema, what makes its network, and the path that its gradients must take."""
LABEL_APART = "ten classes", "people", "vectorised", "weighted people"
"""The models whose plans give the label a partition of its own, in which a record weighs less."""
QUERY_GROUPS = {"query of people": [], "query of kinds": ["@site"], "segments": ["segment"]}
"""The plans whose groups are the label's classes, the sites or clusters, and not `group`."""


def as_csv(path, rows):
    csv.writer(file := io.StringIO()).writerows([NAMES, *rows])
    text = file.getvalue().encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def as_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in [NAMES, *rows]:
        book.active.append([cell.replace("\0", "") if type(cell) is str else cell for cell in row])
    book.save(path)


def typed(cell):
    return float(cell) if type(cell) in (int, float) else None


def as_parquet(path, rows):
    labels, ids, groups = ([row[at] for row in rows] for at in range(3))
    numbers = [[typed(cell) for cell in row[3:]] for row in rows]
    columns = {
        "y": pa.array(labels, pa.int8()),
        "id": pa.array(ids, pa.string()).dictionary_encode(),
        "group": pa.array([None if g is None else str(g) for g in groups], pa.string()),
        **{n: pa.array([r[at] for r in numbers], pa.float64()) for at, n in enumerate(NUMBERS)},
        "input": pa.array(numbers, pa.list_(pa.float64())),
    }
    parquet.write_table(pa.table(columns), path, row_group_size=7)


def as_arrays(path, rows):
    numbers = np.array([[typed(cell) for cell in row[3:]] for row in rows], float)
    texts = {name: [str(row[at]) for row in rows] for at, name in enumerate(NAMES[:3])}
    np.savez(path, **texts, **dict(zip(NUMBERS, numbers.T, strict=True)), input=numbers)


def as_frame(path, rows):
    return pd.DataFrame([[*row, row[3:]] for row in rows], None, [*NAMES, "input"], object)


def as_data_set(path, rows):
    class Items:
        """It hands out one buffer again and again, and fails on an odd cell."""

        buffer = np.zeros(6)

        def __len__(self):
            return len(rows)

        def __getitem__(self, at):
            self.buffer[:] = rows[at][3:]
            return self.buffer, rows[at][0], {"group": rows[at][2]}

    return Items()


FORMATS = {
    "data.csv": (as_csv, [TABLE]),
    "data.csv.gz": (as_csv, [TABLE]),
    "data.xlsx": (as_workbook, [TABLE]),
    "data.parquet": (as_parquet, [TABLE, ARRAYS["columns"]]),
    "data.npz": (as_arrays, [TABLE, ARRAYS["columns"]]),
    "frame": (as_frame, [TABLE, ARRAYS["columns"]]),
    "data set": (as_data_set, [ARRAYS["columns"]]),
}
"""For each: what writes or returns it, and the schemas' columns that it can hold."""


@cache
def model_and_plans(name, device="cpu"):
    """A plan for each statistic that the model can release, under any noise that takes it."""
    data, make, path = MODELS[name]
    schema = Schema(label="y", **data)
    network = {"module": make, "micro_batch": 512 if make is wide else 8}
    model = ModelChoice(**(network if make else {})).build(schema, device)
    assert make is not wide or model.micro_batch == 512
    assert not make or type(model.backends.training.backend).__name__ == path
    plans = {}
    for statistic in STATISTICS:
        wishart = {"mechanism": "wishart", "wishart": (schema.width + 1, 99)}
        for more in ({}, wishart):
            release = {"name": "r", "parts": [{"statistic": statistic}], "noise_multiplier": 1.0}
            plan = {"data": schema, "crossings": [[], ["group"]], "network": model.signature}
            if name in LABEL_APART:
                plan |= {"crossings": [["group"]], "label_apart": True}
            if name in QUERY_GROUPS:
                plan |= {"crossings": [QUERY_GROUPS[name]]}
            plan |= {"epsilon": None, "delta": 1e-5, "trust": "local", "colluders": 0, "sites": 2}
            try:
                plans[statistic] = Plan(**plan, stages=[{"releases": [release | more]}])
            except ValueError:
                continue
    if schema.for_query:  # The other statistics have their turn on the other models.
        plans = {
            name: plan
            for name, plan in plans.items()
            if issubclass(STATISTICS[name], ColumnStatistic)
        }
    if schema.cluster_search:
        plans = {name: plan for name, plan in plans.items() if name.startswith("cluster_")}
    return model, plans


def sums(records, model, plan, broadcast):
    summation = Summation(records, model, plan, plan.strata, "1")
    return summation.sums(plan.release_in(1), broadcast, Randomness.for_use(0))


def exact_sum(records, model, plan, broadcast):
    summation = Summation(records, model, plan, plan.strata, "1")
    return summation.exact_sums(plan.release_in(1), broadcast, Randomness.for_use(0))[0]


@cache
def broadcasts(name, statistic):
    """A plain one, one in which huge weights cancel, and any that sit on a threshold."""
    (model, plans), rng = model_and_plans(name), np.random.default_rng(0)
    plan, width = plans[statistic], plans[statistic].data.width
    plain = Broadcast(
        model.initial() + rng.normal(size=model.initial().shape),
        rng.normal(size=plan.strata.shape) if plan.data.classes else None,
        None if plan.network else rng.normal(size=(width, width)),
        clip=0.7,
        temperature=2.0,
        row_norm=9.0,
    )
    if plan.data.interactions:  # Any numbers must do as a choice, also those out of range.
        chosen = {k: rng.uniform(-2, 13, at) for k, at in Interactions.shapes(plan.data).items()}
        chosen |= {
            "pairs": chosen["pairs"] / 2,
            "factors": rng.normal(size=chosen["factors"].shape),
        }
        flat = Interactions(**chosen).flat
        parameters = np.concatenate([plain.parameters[: -len(flat)], flat])
        plain = plain.replace(parameters=parameters, residual_norm=0.1, interaction_norm=0.1)
    huge = plain.replace(parameters=1e9 * np.sign(plain.parameters), clip=1e-12, sharpness=1e6)
    common = encode(as_frame(None, [COMMON]), plan.data)
    edges = on_thresholds(lambda q: sums(common, model, plan, q) * exact.UNIT, plan, model)
    soft = [plain.replace(temperature=0.01)] if STATISTICS[statistic].needs_softmax_slope else []
    if statistic == "gradient" and len(plan.data.classes) == 2:  # One weight is past the cap.
        edges = [*edges, plain.replace(label_weights=np.array([1e12, 0.3]), clip=1e-12)]
    if statistic in ("bins", "group_bins"):
        # Edges in no order, some of them just at the common row's features.
        spans, names = plan.data.feature_slices, np.array(list(plan.data.columns))
        starts = [spans[name].start for name in names[numeric_indices(plan.data)]]
        at_common = exact.rounded(common.inputs.dense()[0, starts, None], exact.FEATURE_BITS)
        edges = [plain.replace(edges=at_common + rng.integers(-1, 2, (len(starts), EDGES)) * 0.3)]
    if statistic == "group_moments":  # Limits in either order, equal, or as near as they can be.
        count = len(numeric_indices(plan.data))
        lows, gaps = rng.uniform(-1.2, 1.2, (count, 1)), (0.7, -0.7, 0, 1e-15, 1e12)
        edges = [plain.replace(limits=lows + np.array([0, gap])) for gap in gaps]
    if plan.data.cluster_search:
        edges = cluster_broadcasts(plan.data, common.inputs.dense()[0], rng)
    ends = {"largest_error": 3.0, "largest_gain": 0.5, "largest_loss": 2.0}
    fitting = [
        plain.replace(radius=radius, feature_share=0.75, centre=0.3, **ends)
        for radius in (1e-12, 1.7)
        if STATISTICS[statistic].needs_range or STATISTICS[statistic].is_outer_product
    ]
    return [plain, huge, *edges, *soft, *fitting]


def cluster_broadcasts(schema, common, rng):
    """Random clusters, and ones between which huge terms that cancel decide the common row."""
    forms = rng.normal(size=forms_shape(schema))
    tied = 1e11 * forms
    tied[..., -1] -= tied @ exact.rounded(common, exact.FEATURE_BITS)
    centres = rng.normal(size=forms[:, 0].shape)
    return [
        Broadcast(np.zeros((schema.outputs, schema.width))).replace(
            cluster_forms=each, cluster_centres=scale * centres, cluster_radius=radius
        )
        for each, scale, radius in ((forms, 0.1, 2.0), (tied, 1, 1e-12), (tied, 1e11, 1e12))
    ]


def rows_of(rng, count, person, odd):
    rows = []
    for _ in range(count):
        row = [int(rng.integers(2)), person(), "a", *rng.normal(size=6).round(2).tolist()]
        for at in rng.integers(2, 9, rng.integers(3)):
            row[at] = odd[rng.integers(len(odd))]
        rows.append(list(COMMON) if rng.random() < 0.5 else row)
        rows[-1][1] = row[1]
    return rows


def read_at_a_site(folder, file, rows, plan):
    folder.mkdir()
    source = FORMATS[file][0](folder / file, rows)
    settings = {"name": "a", "data": file, "budget": {"epsilon": 1.0, "delta": 1e-5}}
    if plan.data.date_format:
        own = {"x2": {"separator": ";", "spellings": {"b": ["TRUE", 0.11]}}}
        settings |= {
            "date_format": plan.data.date_format,
            "columns": own if file == "frame" else {},
        }
    elif plan.data.for_query:
        settings["columns"] = {"x2": {"spellings": {"0.5": ["a", 1], "NA": [0.11]}}}
    site = SiteFile(**settings).beside(folder / "site.toml")
    store = Snapshots(site, None if source is None else lambda _: source)
    store.prepare("training", plan)
    return store.records("training", plan, "training")


CASES = [(m, f) for m in MODELS for f in FORMATS if MODELS[m][0]["columns"] in FORMATS[f][1]]
CASES += [("query", file) for file in ("data.csv", "data.xlsx", "data.parquet", "frame")]
ONE_FORMAT = {"additive": "data.csv", "layered, copied": "data.csv", "query of people": "data.csv"}
ONE_FORMAT |= dict.fromkeys(["layered, tokens", "layered, recurrent"], "data.parquet")
ONE_FORMAT |= dict.fromkeys(["layered, odd shapes", "layered, wide"], "data.npz")
ONE_FORMAT["pairs"] = "data.csv"
ONE_FORMAT |= dict.fromkeys(["costs", "costs, layered"], "data.csv")
CASES = [(name, file) for name, file in CASES if ONE_FORMAT.get(name, file) == file]
CASES += [("kinds", "data.xlsx"), ("kinds, additive", "data.csv"), ("query of kinds", "frame")]
CASES += [("kinds, pairs", "data.csv")]
CASES += [("external", file) for file in ("data.csv", "data.xlsx", "data.parquet")]
CASES += [("external, people", "frame"), ("external, no labels", "data.csv")]
CASES += [("weighted", "data.csv"), ("weighted people", "frame")]
CASES += [("weighted regression", "data.xlsx"), ("weighted, layered", "data.parquet")]
CASES = [each for each in CASES if each[0] not in ("centres", "subspaces of people")]
CASES += [("centres", "data.csv"), ("subspaces of people", "frame"), ("segments", "data.csv")]
LINEAR = "two classes", "regression", "query", "pairs", "weighted", "weighted regression", "centres"
"""Linear models that between them can release every statistic."""


ON_A_GPU = {
    name: pytest.param(name, file, "cuda", marks=pytest.mark.gpu)
    for name, file in reversed(CASES)
    if "external" not in name and name != "layered, tokens"  # A bad index ends a GPU's process.
}


@pytest.mark.parametrize(
    ("name", "file", "device"), [*((*case, "cpu") for case in CASES), *ON_A_GPU.values()]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.integration
def test_one_person_more_adds_their_own_sums_and_nothing_else(tmp_path, name, file, device):
    model, plans = model_and_plans(name) if device == "cpu" else model_and_plans(name, device)
    rng = np.random.default_rng(CASES.index((name, file)))
    some_plan, reached = next(iter(plans.values())), set()
    has_kinds = MODELS[name][0]["columns"] is KINDS
    odd = ODD + 3 * ODD_OF_KINDS if has_kinds else ODD
    for trial, count in enumerate([1, 7, 16, 33][:: 2 if some_plan.network else 1]):
        others = rows_of(rng, count, lambda: f"p{rng.integers(12)}", odd)
        added = rows_of(rng, 3 if some_plan.data.person else 1, lambda: "new", odd)
        added = added if trial else [[0, "new", True, *COMMON[3:]]]
        added = [FULLEST[trial - 1]] if has_kinds and trial in (1, 2) else added
        at = rng.integers(count + 1) if trial else 0
        before, after, alone = (
            read_at_a_site(tmp_path / f"{trial}-{n}", file, rows, some_plan)
            for n, rows in enumerate([others, [*others[:at], *added, *others[at:]], added])
        )
        for statistic, plan in plans.items():
            release = plan.release_in(1)
            if release.noise.hides_one_row and plan.data.person:
                continue  # Its rows are drawn at random.
            for broadcast in broadcasts(name, statistic):
                without, both, own = (
                    exact_sum(r, model, plan, broadcast) for r in (before, after, alone)
                )
                np.testing.assert_array_equal(both - without, own, err_msg=statistic)
                assert_within_sensitivity(sums(alone, model, plan, broadcast) * exact.UNIT, plan)
                reached |= {statistic} if own.any() else set()
    assert reached >= set(plans) - ({"lifted_moments"} if some_plan.data.person else set())


def assert_within_sensitivity(own, plan):
    (statistic,) = plan.release_in(1).statistics
    if statistic.is_outer_product:
        length = own[np.equal(*np.triu_indices(plan.data.width + 1))].sum() ** 0.5
    else:
        length = np.linalg.norm(own)
    assert length <= statistic.sensitivity(plan.dimensions) * (1 + 1e-15)
    assert np.abs(own).max() <= 1
    if statistic.has_l1_sensitivity:
        assert np.abs(own).sum() <= statistic.l1_sensitivity(plan.dimensions)


@pytest.mark.parametrize("name", ["kinds", "kinds, additive", "query of kinds"])
def test_a_list_past_its_cap_reaches_the_bounds_and_no_further(name):
    model, plans = model_and_plans(name)
    schema = next(iter(plans.values())).data
    for records in (encode(as_frame(None, FULLEST[:1]), schema), canaries(schema, 1)):
        assert records.inputs.lengths()[0] == pytest.approx(schema.radius)
        for plan in plans.values() if schema.for_query else ():
            own = sums(records, model, plan, Broadcast(model.initial())) * exact.UNIT
            (statistic,) = plan.release_in(1).statistics
            bound = statistic.sensitivity(plan.dimensions)
            assert np.linalg.norm(own) == pytest.approx(bound, rel=1e-4)


def test_no_statistic_is_left_out_and_the_thresholds_are_found():
    linear = [model_and_plans(name)[1] for name in LINEAR]
    assert {statistic for plans in linear for statistic in plans} == set(STATISTICS)
    for name in ("two classes", "ten classes", "layered"):
        assert len(broadcasts(name, "clip_count")) > 2 < len(broadcasts(name, "histogram"))
        assert any("score_edges" in each.arguments for each in broadcasts(name, "scores"))


class Watched(dict):
    """A broadcast's arguments, which note each name that is looked up."""

    def __init__(self):
        self.names = set()

    def get(self, name, default=None):
        self.names.add(name)
        return default

    def __missing__(self, name):
        raise AssertionError(f"{name!r} must be read through its Argument")


def linear_plan_with(statistic):
    """The first linear model that can release a statistic, and the plan in which it does."""
    found = (model_and_plans(name) for name in LINEAR)
    return next((model, plans[statistic]) for model, plans in found if statistic in plans)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_a_statistic_reads_exactly_the_arguments_that_it_declares(statistic):
    model, plan = linear_plan_with(statistic)
    broadcast = Broadcast(model.initial())
    broadcast.arguments = Watched()
    sums(encode(as_frame(None, [COMMON]), plan.data), model, plan, broadcast)
    assert broadcast.arguments.names == {each.name for each in STATISTICS[statistic].arguments}


def test_arguments_with_one_name_are_one_argument():
    declared, own = {}, set(vars(Broadcast()))
    for argument in (each for kind in STATISTICS.values() for each in kind.arguments):
        assert declared.setdefault(argument.name, argument) is argument
        assert argument.name not in own


@pytest.mark.parametrize("statistic", STATISTICS)
def test_a_site_takes_a_declared_argument_and_refuses_any_other(statistic):
    _, plan = linear_plan_with(statistic)
    arguments = STATISTICS[statistic].arguments
    given = {each.name: np.ones(each.shape(plan.dimensions)) for each in arguments}
    assert set(read_broadcast(Broadcast(**given).to_bytes(), plan).arguments) == set(given)
    with pytest.raises(Refusal, match="'undeclared'"):
        read_broadcast(Broadcast(**given, undeclared=1.0).to_bytes(), plan)
