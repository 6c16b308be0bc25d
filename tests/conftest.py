import functools
import gc
import os
import re
import sys
from dataclasses import dataclass

import pytest

from simulations.flower_processes import OFFLINE

os.environ.update(OFFLINE)  # Flower reads these when it is imported.
os.environ["FLOWER_RACO_CACHE"] = ""  # No embedding is kept, unless a test asks for that.
os.environ["MPLBACKEND"] = "Agg"
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Tests run side by side.


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run `flower-raco` in this process, with a temporary working directory."""
    from flower_raco.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["flower-raco", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def adult():
    from flower_raco import load_adult

    return load_adult()


@pytest.fixture
def paths(tmp_path):
    """Three deployed sites, each with room in its budget for one training."""
    from by_hand import NAMES
    from helpers import make_sites, table

    return make_sites(
        tmp_path, {name: table(200, at) for at, name in enumerate(NAMES)}, epsilon=1.5
    )


@pytest.fixture
def server(paths):
    from by_hand import Coordinator

    return Coordinator(paths).enrol()


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    from encoders import write_text_encoder

    return write_text_encoder(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def image_encoder(tmp_path_factory):
    from encoders import write_image_encoder

    return write_image_encoder(tmp_path_factory.mktemp("image"))


@pytest.fixture(autouse=True)
def unparsed_plans():
    """A site keeps the plans that it has parsed, with their noise, and a test may patch that."""
    from flower_raco.core.site import site

    site._parse_plan.cache_clear()


@pytest.fixture(autouse=True)
def unrendered_curves(request, monkeypatch):
    """Draw the training curves, but render them only in the report's tests and the second tier.

    Rendering takes longer than most of the tests' trainings do.
    """
    from matplotlib.figure import Figure

    from flower_raco.report.plots import TrainingCurves

    if request.path.parent.name != "report" and not request.node.get_closest_marker("integration"):
        monkeypatch.setattr(TrainingCurves, "image", lambda plot, _: plot.draw(Figure()) or b"")


def _names_gpu_marker(path):
    return bool(re.search(r"mark\.gpu\b|\bDEVICES\b", path.read_text()))


def pytest_configure(config):
    if config.option.markexpr == "gpu":
        config.option.doctestmodules = False


def pytest_ignore_collect(collection_path, config):
    """Under `-m gpu`, import only files with GPU tests. Others need packages that may be absent."""
    if config.option.markexpr == "gpu" and collection_path.suffix == ".py":
        return None if _names_gpu_marker(collection_path) else True
    return None


def pytest_itemcollected(item):
    if item.get_closest_marker("gpu") and not _names_gpu_marker(item.path):
        raise pytest.UsageError(f"-m gpu would miss {item.nodeid}: use mark.gpu or DEVICES there")


@pytest.fixture(scope="session", autouse=True)
def operators_listed_once():
    """Halve the time of tracing a small network, which the tests do hundreds of times.

    For each trace, torch looks up all its composite operators again for each of its namespaces.
    That changes nothing unless an operator has been registered since.
    """
    import torch
    from torch._export import utils

    look_up = utils._materialize_cpp_cia_ops
    once_for = functools.lru_cache(maxsize=1)(lambda _: look_up())
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            utils,
            "_materialize_cpp_cia_ops",
            lambda: once_for(len(registered("CompositeImplicitAutograd"))),
        )
        yield


def pytest_collection_finish():
    gc.freeze()  # Or every collection of garbage would search all the libraries again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
