"""A site takes messages of one format, and binds its masks to the plan's very bytes."""

import json

import pytest

from flower_raco.core.privacy.plan import Plan
from flower_raco.core.site.protocol import ENROL, RELEASE, Envelope

from helpers import statement


def test_an_invitation_of_format_1_is_declined_at_no_cost(server):
    plan = json.loads(server.plan.model_dump_json())
    header = json.dumps({"format_version": 1, "training": "1" * 32, "plan": plan})
    assert server.send(0, ENROL, Envelope(header.encode())) == "MALFORMED"
    assert not statement(server.paths["a"]).charges


def test_a_round_of_format_1_is_declined_at_no_cost(server):
    request = server.request()
    header = json.dumps(json.loads(request.header) | {"format_version": 1})
    assert server.send(0, RELEASE, Envelope(header.encode(), request.body)) == "MALFORMED"
    assert not statement(server.paths["a"]).charges
    assert server.adds_up([server.ask(site) for site in range(3)])


@pytest.mark.parametrize("told", [[0, 1, 2], [0]])
def test_masks_cancel_only_among_sites_that_were_sent_the_same_bytes(server, told):
    spaced = Plan.from_text(json.dumps(json.loads(server.plan.text), indent=1))
    assert spaced == server.plan
    server.training = "2" * 32
    server.enrol(dict.fromkeys(told, spaced))
    assert server.adds_up([server.ask(site) for site in range(3)]) == (len(told) == 3)
