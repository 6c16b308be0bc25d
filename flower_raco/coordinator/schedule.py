"""Tracks which of the plan's rounds comes next, and which sites take part in it."""

from collections.abc import Iterable

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Ints
from flower_raco.core.privacy.plan import Plan, Release


class RoundSchedule(Stateful):
    """A run's position in its plan, and the sites that remain.

    Rounds only go forward. A round that is abandoned or not needed is skipped for good, so no round
    is ever put to two different sets of sites.

    Args:
        plan: The run's plan.
        sites: The names of all the enrolled sites, in the run's fixed order.
    """

    passed: int = saved("passed", 0)
    """The number of rounds that have been answered or skipped."""
    answered: int = saved("answered", 0)
    """The number of rounds answered so far in the current stage, such as the training steps."""
    left_in: Ints = saved("left_in")
    """For each site, the round in which it was dropped, or 0 if it still takes part."""

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        self.plan, self.sites = plan, sites
        self.left_in = np.zeros(len(sites), np.int64)

    @property
    def left(self) -> dict[str, int]:
        """For each site that was dropped, the round in which that happened."""
        return {site: int(at) for site, at in zip(self.sites, self.left_in, strict=True) if at}

    @property
    def present(self) -> list[str]:
        """The sites that still take part, in the run's fixed order of sites."""
        return [site for site, at in zip(self.sites, self.left_in, strict=True) if not at]

    @property
    def number(self) -> int:
        """The current round's number, counting from 1."""
        return self.passed + 1

    @property
    def is_over(self) -> bool:
        """Whether every round has been answered or skipped."""
        return self.passed == self.plan.rounds

    @property
    def release(self) -> Release:
        """The statistics that the sites are asked for in the current round, with their noise."""
        return self.plan.release_in(self.number)

    @property
    def may_lose(self) -> int:
        """How many sites may be dropped in this round.

        Dropping a site abandons the round. So the result is 0 unless the same statistics were
        already released in an earlier round of this stage, or are planned for a later one.
        """
        stage, rounds = self.plan.stage_of(self.number)
        cycle = len(stage.releases)
        has_fallback = self.answered >= cycle or self.number + cycle in rounds
        if not (self.plan.min_sites and has_fallback):
            return 0
        return len(self.present) - self.plan.min_sites

    def count_answer(self) -> None:
        """Count the current round as answered, and move on, skipping any unneeded spare rounds.

        If the next round begins a new stage, `answered` is reset to 0.
        """
        stage, rounds = self.plan.stage_of(self.number)
        self.answered += 1
        has_enough = self.answered == (stage.count - stage.spare) * len(stage.releases)
        self._go_to(rounds.stop if has_enough else self.number + 1, rounds)

    def give_up(self, sites: Iterable[str]) -> None:
        """Drop sites, abandon the current round, and move to the next that asks for the same sums.

        If the current stage of the plan has no such round left, move to the next stage.

        Args:
            sites: The names of the sites to drop.
        """
        stage, rounds = self.plan.stage_of(self.number)
        self.left_in[[self.sites.index(site) for site in sites]] = self.number
        self._go_to(min(self.number + len(stage.releases), rounds.stop), rounds)

    def _go_to(self, number: int, rounds: range) -> None:
        """Move to round `number`. If it is outside `rounds`, the stage so far, reset `answered`."""
        self.passed = number - 1
        if number not in rounds:
            self.answered = 0
