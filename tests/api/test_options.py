"""The functions and the commands take one list of options."""

from inspect import signature

import pytest

from flower_raco import fit, frontier, tune
from flower_raco.options import OPTIONS

from helpers import quick_job, table


@pytest.mark.parametrize("function", [fit, frontier, tune])
def test_help_shows_every_option_with_its_default(function):
    shown = signature(function).parameters
    assert list(shown)[-len(OPTIONS) :] == list(OPTIONS)
    assert (shown["device"].default, shown["resume"].default) == ("auto", False)


def test_fit_describes_every_option_and_train_has_its_flag(cli):
    flags = cli("train", "--help").out
    for name in set(OPTIONS) - {"model", "progress"}:
        assert f"--{'from' if name == 'start' else name.replace('_', '-')} " in flags
    assert all(f"{name}: " in fit.__doc__ for name in OPTIONS)


def test_a_misspelt_ledger_is_refused_and_not_left_uncharged():
    with pytest.raises(TypeError, match="did you mean 'ledger'"):
        fit(quick_job(), table(), legder="ledger.sqlite")
