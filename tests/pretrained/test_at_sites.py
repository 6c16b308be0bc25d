"""A real site embeds only with what its operator approved, and no record has a say in that."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from flower_raco import Job, RaCO, UserError
from flower_raco.core.privacy.randomness import Randomness
from flower_raco.core.site.site_file import SiteFile
from flower_raco.core.site.snapshots import Snapshots
from flower_raco.core.statistics.broadcast import Broadcast
from flower_raco.job.planning import make_plan

from encoders import notes, scan, write_text_encoder
from helpers import DeployedGrid, Serving, approve, edit, make_sites, statement, summation_of

ON_THE_HUB = "someone/some-encoder"


def job_for(**columns):
    data = {"label": "y", "classes": ["no", "yes"], "columns": columns}
    tables = {"privacy": {"epsilon": 3.0, "delta": 1e-5}, "federation": {"sites": 1}}
    return Job(data=data, **tables)


def by_its_name_on_the_hub(folder):
    pinned = job_for(note={"text": folder}).data.columns["note"]
    return job_for(note={"text": ON_THE_HUB, "size": pinned.size, "digest": pinned.digest})


def allow(path, line):
    edit(path, "\nledger =", f"\n{line}\nledger =")


@pytest.fixture
def hub():
    """Stands for the hub's client, on a machine that has downloaded nothing."""
    with patch("huggingface_hub.snapshot_download", side_effect=OSError("no such model")) as asked:
        yield asked


def test_a_supernode_declines_an_encoder_that_it_lacks_or_has_not_approved(
    tmp_path, text_encoder, hub
):
    paths, asked = make_sites(tmp_path, {"a": notes(1500)}), by_its_name_on_the_hub(text_encoder)
    other, plain = write_text_encoder(tmp_path / "other", seed=1), paths["a"].read_text()
    for listed in ("[]", f'["{ON_THE_HUB}"]', f'{{ "{ON_THE_HUB}" = "{other}" }}'):
        allow(paths["a"], f"encoders = {listed}")
        with pytest.raises(UserError, match="has not approved the job's encoder"):
            RaCO.from_job(asked).start(DeployedGrid(paths))
        paths["a"].write_text(plain)
    assert [call.kwargs.get("local_files_only") for call in hub.call_args_list] == [True]
    assert not statement(paths["a"]).charges

    shutil.copytree(text_encoder, paths["a"].with_name("models") / "ours")
    allow(paths["a"], f'encoders = {{ "{ON_THE_HUB}" = "models/ours" }}')
    assert RaCO.from_job(asked).start(DeployedGrid(paths)).report["accuracy"]["estimate"] > 0.85


def test_a_serving_site_embeds_when_it_approves_and_never_after(tmp_path, text_encoder):
    paths, asked = make_sites(tmp_path, {"a": notes(1500)}), job_for(note={"text": text_encoder})
    allow(paths["a"], f'encoders = ["{text_encoder}"]')
    approve(paths, asked)
    with patch("flower_raco.core.records.embedding.Embedder.load", side_effect=AssertionError):
        run = RaCO.from_job(asked).start(DeployedGrid(paths, app=Serving()))
    assert run.report["accuracy"]["estimate"] > 0.85


def test_an_operators_command_reads_no_encoder_that_the_site_file_does_not_list(cli, hub):
    notes(50).to_csv("data.csv", index=False)
    assert cli("site", "init", "--name", "a", "--data", "data.csv", "--epsilon", 3).status == 0
    text = job_for(note={"min": 0, "max": 1}).to_toml()
    Path("job.toml").write_text(text.replace("min = 0.0\nmax = 1.0", f'text = "{ON_THE_HUB}"'))
    for command in ("check", "approve"):
        refused = cli("site", command, "job.toml")
        assert (refused.status, "`encoders` does not list" in refused.err) == (2, True)
    assert not hub.called


def test_one_record_more_adds_its_own_sums_and_nothing_else(tmp_path, text_encoder, image_encoder):
    asked = job_for(note={"text": text_encoder}, scan={"image": image_encoder})
    plan, rng = make_plan(asked, 1), np.random.default_rng(0)
    rows = notes(12).assign(scan=[scan("no", at % 5) for at in range(12)])
    rows.loc[[1, 7], "note"] = ["calm " * 10_000, None]
    rows.loc[[2, 7], "scan"] = [b"damaged", None]
    settings = {"name": "a", "data": "a.parquet", "encoders": [text_encoder, image_encoder]}
    site = SiteFile(**settings, budget={"epsilon": 1.0, "delta": 1e-5})
    store, width = Snapshots(site.beside(tmp_path / "site.toml")), plan.data.width
    broadcast = Broadcast(1e9 * rng.normal(size=(1, width)), basis=rng.normal(size=(width, width)))

    def sums(name, table):
        pd.DataFrame(table).to_parquet(tmp_path / "a.parquet")
        store.prepare(name, plan)
        summation = summation_of(store.records(name, plan, "training"), plan)
        found = (
            summation.exact_sums(r, broadcast, Randomness.for_use(0)) for r, _ in plan.releases
        )
        return np.concatenate([part.ravel() for parts in found for part in parts])

    everyone = sums("all", rows)
    for at in (0, 1, 2, 7):
        others, own = sums(f"without-{at}", rows.drop(at)), sums(f"only-{at}", rows.loc[[at]])
        np.testing.assert_array_equal(everyone - others, own)
        assert own.any()
