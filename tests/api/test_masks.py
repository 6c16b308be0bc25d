"""Sites in one process share masks with their neighbours alone."""

import sqlite3
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest

from flower_raco import RaCO, fit
from flower_raco.core.privacy.ledger import Ledger
from flower_raco.core.privacy.masks import MaskKey
from flower_raco.core.records.encoding import encode
from flower_raco.core.site.site import Site
from flower_raco.simulation.sites import InMemoryStore, Simulator

from helpers import DeployedGrid, make_sites, quick_job, table

ROWS = table(300)


def partners_in(train):
    """Return the result of `train()`, and the numbers of masks that its replies had."""
    with patch.object(MaskKey, "mask", autospec=True, side_effect=MaskKey.mask) as mask:
        return train(), {len(call.args[2]) for call in mask.call_args_list}


@pytest.mark.parametrize(("sites", "neighbours"), [(2, 1), (3, 2), (7, 2)])
def test_the_totals_are_those_of_masks_between_all_pairs(sites, neighbours):
    def train():
        return fit(quick_job(), ROWS, split=sites, seed=0).parameters

    found, partners = partners_in(train)
    with patch.object(Simulator, "masking_in_a_ring", lambda simulator: simulator):
        expected, everyone = partners_in(train)
    assert (partners, everyone) == ({neighbours}, {sites - 1})
    np.testing.assert_array_equal(found, expected)


def test_real_sites_and_other_simulated_ones_mask_with_every_peer(tmp_path):
    paths = make_sites(tmp_path, dict.fromkeys("abcde", ROWS))
    strategy = RaCO.from_job(job := quick_job(federation={"sites": 5}))
    assert partners_in(lambda: strategy.start(DeployedGrid(paths)))[1] == {4}
    simulator = Simulator(job.data, tmp_path / ".sites", None, None)
    assert type(simulator.site(0, "a", InMemoryStore(encode(ROWS, job.data)), None)) is Site


def test_no_reply_that_stays_in_a_ledger_can_be_read_alone(tmp_path):
    Ledger.create(path := tmp_path / "ledger.sqlite", None).close()
    fit(quick_job(), ROWS, split=5, ledger=path)
    with closing(sqlite3.connect(path)) as ledger:
        replies = [
            np.frombuffer(r, "<i8") for (r,) in ledger.execute("SELECT reply FROM enrolments")
        ]
    assert all(np.median(np.abs(reply / 2**60)) > 1 for reply in replies)
    assert np.abs(sum(replies)).max() < 2**40


def test_a_run_that_stopped_between_two_sites_replies_keeps_its_ring(tmp_path):
    real, calls = Site.release, iter(range(12))

    def release(*given):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*given)

    options = {"split": 5, "seed": 0}
    with patch.object(Site, "release", release), pytest.raises(KeyboardInterrupt):
        fit(quick_job(), ROWS, out=tmp_path, **options)
    resumed = fit(quick_job(), ROWS, out=tmp_path, resume=True, **options)
    np.testing.assert_array_equal(resumed.parameters, fit(quick_job(), ROWS, **options).parameters)
