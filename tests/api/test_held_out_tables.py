"""Held-out tables that several simulated sites share."""

import pytest

from flower_raco import DataWarning, fit

from helpers import job, table


def test_a_held_out_table_that_two_sites_name_counts_once():
    exact, shared = job(epsilon=float("inf"), strategy={"steps": 2}), table(50, 2)
    with pytest.warns(DataWarning, match="held out twice"):
        run = fit(exact, [table(100), table(100, 1)], held_out=[shared, shared])
    assert run.report["held_out"]["records"] == 50
