"""What a serving site writes to its log when the same thing happens again and again."""

import pytest

from flower_raco.core.site.serving import log
from flower_raco.transport.node import log_to

from by_hand import Coordinator
from helpers import Serving, approve, make_sites, quick_job, table


@pytest.fixture
def file(tmp_path, monkeypatch):
    for name in ("filters", "handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    level = log.level
    log_to(tmp_path / "serving.log")
    yield tmp_path / "serving.log"
    log.setLevel(level)
    for handler in log.handlers:
        handler.close()


def test_a_repeated_refusal_is_logged_once_until_something_else_happens(tmp_path, file):
    paths = make_sites(tmp_path, {"a": table(50)})
    approve(paths, quick_job())
    approved, other = (Coordinator(paths, quick_job(epsilon=e), app=Serving()) for e in (1.0, 1.2))
    for coordinator in (other, other, approved, other, other):
        coordinator.invite()
    lines = file.read_text().splitlines()
    assert [line.split()[2] for line in lines] == ["declined:", "enrolled", "declined:"]


@pytest.mark.parametrize(
    ("line", "count"), [("no SuperLink; trying again", 1), ("overran a deadline of 1 s", 2)]
)
def test_a_repeated_connection_failure_is_dropped_but_no_overrun_is(file, line, count):
    log.warning(line)
    log.warning(line)
    assert file.read_text().count(line) == count
