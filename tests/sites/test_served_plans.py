"""Plans that a site refuses by itself, whatever their planner allowed."""

from pathlib import Path

import pytest
import torch
from torch import nn

from flower_raco import Job, RaCO, UserError
from flower_raco.core.site.site_file import SiteFile
from flower_raco.job.planning import hypothetical_plan
from flower_raco.tools.site_review import Review

from by_hand import Coordinator
from helpers import DeployedGrid, Serving, approve, edit, make_sites, quick_job, statement, table
from networks import Made


def factorising():
    def step(m, x):
        hidden = m.dense(x)
        return torch.linalg.cholesky(torch.diag_embed(hidden + 500)).sum(2)

    return Made(step, dense=nn.Linear(9, 2))


def test_a_large_delta_is_declined_at_enrolment(tmp_path):
    paths = make_sites(tmp_path, {"a": table(50)}, rule="gaussian")
    server = Coordinator(paths)
    assert server.invite(plan=hypothetical_plan(quick_job(epsilon=0.01, delta=0.3), 1)) == "DELTA"
    assert not statement(paths["a"]).charges


@pytest.mark.integration
def test_a_network_that_can_fail_is_served_only_if_the_site_file_allows_it(cli, tmp_path):
    model = {"factory": "test_served_plans:factorising", "micro_batch": 8}
    trained = quick_job(federation={"sites": 1}).replace(model=model)
    (site,) = (paths := make_sites(tmp_path, {"a": table(50)})).values()
    edit(site, "[peers]", f'[model]\nfactory = "{model["factory"]}"\nmicro_batch = 8\n[peers]')
    Path("job.toml").write_text(trained.to_toml())
    refused = cli("site", "approve", "job.toml", "--site", site)
    assert (refused.status, "linalg_cholesky" in refused.out) == (2, True)

    approve(paths, trained)  # As if the site file had allowed it then.
    with pytest.raises(UserError, match="does not serve a network"):
        RaCO.from_job(trained).start(DeployedGrid(paths, app=Serving()))
    assert not statement(site).charges
    edit(site, "\nledger =", "\nallow_value_dependent_networks = true\nledger =")
    assert RaCO.from_job(trained).start(DeployedGrid(paths, app=Serving())).report["epsilon"] == 1


def half_unreadable(path):
    return [(torch.zeros(2), "yes") if at % 2 else object() for at in range(60)]


def test_items_that_the_job_cannot_read_count_towards_max_rows(tmp_path):
    data = {"label": "y", "classes": ["no", "yes"], "input": {"shape": [2]}}
    asked = Job(data=data, privacy={"epsilon": 1.0, "delta": 1e-5}, model={"kind": "mlp"})
    (site,) = make_sites(tmp_path, {"a": table(5)}).values()
    edit(site, "\nledger =", '\nloader = "test_served_plans:half_unreadable"\nledger =')
    edit(site, "max_rows = 100000", "max_rows = 50")
    (remark,) = Review(SiteFile.load(site), asked, 1).check_data(to_serve=True)
    assert (remark.level, "has 60 rows" in remark.text) == ("problem", True)
