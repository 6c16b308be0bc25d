"""A release's role is its own, and a stored plan that implies it by a name gets that one."""

import json

import pytest

from flower_raco.core.privacy.plan import Plan, Role
from flower_raco.job.planning import make_plan

from helpers import quick_job


@pytest.mark.parametrize(
    ("name", "role", "trial"),
    [
        ("survey", Role.PRELIMINARY, 0),
        ("gradient_12", Role.STEP, 12),
        ("check_2", Role.EVALUATION, 2),
        ("held_out", Role.EVALUATION, 0),
    ],
)
def test_a_stored_release_gets_the_role_that_its_name_implies(name, role, trial):
    release = {"name": name, "parts": [{"statistic": "sizes"}], "noise_multiplier": 1.0}
    stored = json.loads(make_plan(quick_job(), 1).text)
    text = json.dumps(stored | {"format_version": 1, "stages": [{"releases": [release]}]})
    plan = Plan.from_text(text)
    assert (plan.release_in(1).role, plan.release_in(1).trial, plan.text) == (role, trial, text)


def test_a_release_is_found_by_its_role_under_any_name_and_in_any_place():
    stored = json.loads(make_plan(quick_job(), 1).model_dump_json())
    for stage, name, role in zip(stored["stages"], ["check", "a", "survey_3"], Role, strict=True):
        stage["releases"][0] |= {"name": name, "role": role, "trial": 0}
    stored["stages"].reverse()
    plan = Plan.model_validate_json(Plan.model_validate(stored).model_dump_json())
    assert [plan.release(role).name for role in Role] == ["check", "a", "survey_3"]
