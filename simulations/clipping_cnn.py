"""The four clipping rules with the CNN of arXiv 2506.01396, on a grid small enough for minutes."""

import pandas as pd

from simulations.clipping import Search, compare
from simulations.runner import Runner

CASES = ("skewed-mnist",)
_SEARCH = Search("cnn", norms=(0.1, 1.0, 10.0), rates=(1.5, 4.0))


def run(runner: Runner, names: list[str]) -> pd.DataFrame:
    """Train 16 times to tune the rules, and then four times for each fresh seed."""
    return compare(runner, "clipping_cnn", dict.fromkeys(names, _SEARCH), runner.seeds(2), [])
