"""The functions and the commands take the same options, and pass each one on."""

from dataclasses import asdict, fields, replace
from inspect import Parameter, signature
from pathlib import Path
from unittest.mock import patch

import pytest

from flower_raco import describe, fit, frontier, synthesize, tune
from flower_raco.options import Options

from helpers import quick_job, table

NAMES = [field.name for field in fields(Options)]
SERIES_NAMES = [name for name in NAMES if name != "on_round"]
QUERY_NAMES = [name for name in SERIES_NAMES if name not in ("held_out", "start")]
FUNCTIONS = {fit: NAMES} | dict.fromkeys([frontier, tune], SERIES_NAMES)
FUNCTIONS |= dict.fromkeys([describe, synthesize], QUERY_NAMES)


class Reached(Exception):
    """Stops a call at `in_process`."""


def options_passed(call, module="flower_raco.api.fit"):
    with patch(f"{module}.in_process", side_effect=Reached) as in_process, pytest.raises(Reached):
        call()
    return in_process.call_args.args[-1]


def arguments_of(function):
    return quick_job(), table(9), *([{"strategy.steps": [2, 3]}] if function is tune else [])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_option_is_a_documented_keyword_with_the_shared_default(function):
    parameters = signature(function).parameters
    for name in FUNCTIONS[function]:
        assert parameters[name].kind is Parameter.KEYWORD_ONLY
        assert parameters[name].default == getattr(Options(), name)
        assert f"{name}: " in function.__doc__


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_keyword_reaches_the_option_of_its_name(function):
    given = {name: f"the {name}" for name in FUNCTIONS[function]}
    passed = options_passed(lambda: function(*arguments_of(function), **given), function.__module__)
    assert asdict(passed) == asdict(Options()) | given


@pytest.mark.parametrize("command", ["train", "frontier", "tune", "describe", "synthesize"])
def test_every_flag_reaches_the_option_of_its_name(cli, command):
    Path("job.toml").write_text(quick_job().to_toml())
    Path("budget").touch()
    flags = "--out run --split 3 --images scans --ledger budget --resume --seed 7 --device cpu"
    expected = Options("3", Path("scans"), Path("budget"), True, 7, "cpu", Path("run"))
    if command == "train":
        flags += " --held-out test.csv --from first"
        expected = replace(expected, held_out=[Path("test.csv")], start=Path("first"))
    if command == "tune":
        flags += " --try strategy.steps=2,3"
    passed = options_passed(lambda: cli(command, "job.toml", "rows.csv", *flags.split()))
    assert replace(passed, progress=None) == expected


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_misspelt_ledger_is_refused_and_not_left_uncharged(function):
    with pytest.raises(TypeError, match="legder"):
        function(*arguments_of(function), legder="ledger.sqlite")
