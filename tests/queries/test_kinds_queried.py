"""Both queries on special values, ranges of codes, lists and units, beside pandas's own shares."""

import numpy as np
import pandas as pd
import pytest

from flower_raco import Job, UserError, describe, synthesize
from flower_raco.core.records.encoding import encode
from flower_raco.queries.synthesize import mixture
from flower_raco.run.scoring import read_labelled

from helpers import job
from kinds import CODES, COLUMNS, kinds_job, kinds_table

pytestmark = pytest.mark.filterwarnings("error::flower_raco.DataWarning")
ROWS = kinds_table(4000)


def test_describe_finds_their_shares_and_keeps_their_declarations(tmp_path):
    wide = {"visits": {"min": -1e6, "max": 1e6}, "stay": {"max": 1e6}}
    columns = {name: entry | wide.get(name, {}) for name, entry in COLUMNS.items()}
    columns["star"] = {"from": "code", "categories": {"a": [{"exactly": "V*"}, "V45"], "b": "*"}}
    cost = {"label": "cost", "classes": (), "range": [0, 1e6], "unit": "$", "columns": columns}
    found = describe(kinds_job(data=cost, epsilon=10.0), ROWS, out=tmp_path, seed=0)
    estimates = found.table.set_index(["column", "figure", "of"])["estimate"].to_dict()
    truth = {("visits", "special", code): (ROWS["visits"] == code).mean() for code in (-9, -8, -7)}
    truth["left", "special", COLUMNS["left"]["special"][0]] = (ROWS["left"] == "99991231").mean()
    listed = {name: ROWS["drugs"].str.contains(name).mean() for name in COLUMNS["drugs"]["any_of"]}
    truth |= {("drugs", "share", v): s for v, s in listed.items()}
    chapters = ROWS["code"].map(CODES).value_counts(normalize=True)
    truth |= {("code", "share", name): share for name, share in chapters.items()}
    assert {key: estimates[key] for key in truth} == pytest.approx(truth, abs=0.005)
    assert estimates["stay", "quantile", 0.5] == pytest.approx(24, abs=1)

    text, revised = (tmp_path / "job.toml").read_text(), Job.load(tmp_path / "job.toml").data
    assert revised == found.job.data
    assert 'diabetes = ["250*"]' in text
    assert "special = [-9, -8, -7]" in text
    assert 0 <= revised.columns["visits"].min < revised.columns["visits"].max < 15
    assert revised.columns["left"].max.year < 2024
    assert (revised.columns["stay"].unit, revised.unit) == ("hours", "$")
    assert 40 < revised.range[0] < revised.range[1] < 160
    assert "visits: special values" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("at_most", [1, 3])
@pytest.mark.integration
def test_a_synthetic_table_reads_back_with_their_shares_by_label(monkeypatch, tmp_path, at_most):
    monkeypatch.setattr(mixture, "FIT_STEPS", 120)
    columns = COLUMNS | {"drugs": COLUMNS["drugs"] | {"at_most": at_most}}
    asked = kinds_job(data={"columns": columns, "decimal": ","}, epsilon=30.0)
    rows = ROWS.assign(usage=ROWS["usage"].str.replace(".", ","))
    rows["code"] = rows["code"].str.replace(r"^(\d+)\.", r"\1,", regex=True)
    rows["drugs"] = [";".join(cell.split(";")[:at_most]) for cell in rows["drugs"]]
    found = synthesize(asked, rows, rows=10_000, out=tmp_path, seed=0)
    real = encode(rows, asked.data)
    copied = read_labelled(tmp_path / "synthetic.csv", asked, None)
    for label in (0, 1):
        means = (each.inputs.dense()[each.labels == label].mean(0) for each in (real, copied))
        np.testing.assert_allclose(*means, atol=0.025)
    assert found.table["drugs"].str.count(";").max() == at_most - 1
    features = pd.DataFrame(real.inputs.dense()[:, :-1], columns=found.covariance.columns)
    np.testing.assert_allclose(features["visits = -8"], rows["visits"] == -8)
    variances = found.components.drop_duplicates("component")["variance"]
    np.testing.assert_allclose(variances, np.linalg.eigvalsh(features.cov())[:-11:-1], atol=0.02)


def test_a_range_whose_codes_all_belong_elsewhere_cannot_be_synthesised():
    categories = {"both": {"min": 1, "max": 2}, "one": [1], "two": [2], "other": "*"}
    with pytest.raises(UserError, match="no code was found to write for 'both'"):
        synthesize(job(data={"columns": {"visits": {"categories": categories}}}), ROWS)
