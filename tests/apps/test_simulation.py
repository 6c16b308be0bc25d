"""How the simulation's apps read the tables that the run config names."""

import pandas as pd
import pytest
from flwr.app import Context, RecordDict

from flower_raco import DataWarning, UserError
from flower_raco.apps.simulation import set_up_simulation

from helpers import quick_job, table


@pytest.mark.parametrize("loader", [None, pd.read_csv])
def test_no_record_counts_twice_whoever_loads_the_files(tmp_path, monkeypatch, loader):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abh"):
        table(40, seed).to_csv(name, index=False)

    def arranged(data):
        config = {"data": data, "held-out": f"h,{tmp_path / 'h'}", "out": str(tmp_path)}
        return set_up_simulation(
            quick_job(), loader, Context(1, 1, {}, RecordDict(), config), 2, "cpu"
        )

    with pytest.raises(UserError, match="given twice"):
        arranged("a,a")
    owner_tables, simulator = arranged("a,b")
    with pytest.warns(DataWarning, match="held out twice"):
        first, second = (owner_tables.store(at, simulator) for at in range(2))
    assert (len(first.held_out), second.held_out) == (40, None)
