"""The parsed text of a job file works wherever a job's dict does."""

import tomllib
from pathlib import Path

import pandas as pd
import pytest

from flower_raco import Job, UserError, fit


@pytest.fixture
def drafted(cli):
    table = pd.DataFrame({"x": [at / 7 for at in range(200)], "y": ["no"] * 100 + ["yes"] * 100})
    table.to_csv("a.csv", index=False)
    Path("job.toml").write_text(text := cli("init", "a.csv", "--label", "y").out)
    return tomllib.loads(text)


def test_a_drafted_job_works_as_a_dict(drafted):
    assert Job(**drafted) == Job.load("job.toml")
    assert fit(drafted, "a.csv", seed=0).job == Job.load("job.toml")
    assert drafted["format_version"] == 1


def test_a_newer_format_is_refused_as_in_a_file_before_its_unknown_keys(drafted):
    newer = drafted | {"format_version": 2, "novelty": True}
    words = "has format version 2, and this flower-raco reads version 1; upgrade flower-raco"
    with pytest.raises(UserError, match=words):
        fit(newer, "a.csv")
    with pytest.raises(ValueError, match=words):
        Job(**newer)
