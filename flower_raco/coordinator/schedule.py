"""Which of the plan's rounds comes next, and which sites take part in it."""

from collections.abc import Iterable

import numpy as np

from flower_raco.analysis import Stateful, saved
from flower_raco.core.base.arrays import Ints
from flower_raco.core.privacy.plan import Plan, Release


class RoundSchedule(Stateful):
    """The run's place in its plan, and the sites that remain.

    Rounds only go forward: one that is given up or not needed is skipped for good, so no round is
    put to two different sets of sites.
    """

    passed: int = saved("passed", 0)
    """The number of rounds that have been answered or skipped."""
    answered: int = saved("answered", 0)
    """The number of rounds of the present stage that have been answered."""
    left_in: Ints = saved("left_in")
    """For each site, the round in which it was given up, or else 0."""

    def __init__(self, plan: Plan, sites: tuple[str, ...]) -> None:
        self.plan, self.sites, self.left_in = plan, sites, np.zeros(len(sites), np.int64)

    @property
    def left(self) -> dict[str, int]:
        """The sites that have been given up, each with the round in which that was."""
        return {site: int(at) for site, at in zip(self.sites, self.left_in, strict=True) if at}

    @property
    def present(self) -> list[str]:
        return [site for site, at in zip(self.sites, self.left_in, strict=True) if not at]

    @property
    def number(self) -> int:
        return self.passed + 1

    @property
    def is_over(self) -> bool:
        return self.passed == self.plan.rounds

    @property
    def release(self) -> Release:
        return self.plan.release_in(self.number)

    @property
    def may_lose(self) -> int:
        """How many sites can be given up in this round: 0 if a release would then go unmade."""
        stage, rounds = self.plan.stage_of(self.number)
        width = len(stage.releases)
        if not self.plan.min_sites or not (self.answered >= width or self.number + width in rounds):
            return 0
        return len(self.present) - self.plan.min_sites

    def count_answer(self) -> None:
        """Go to the next round that is needed. If that begins a stage, `answered` is 0."""
        stage, rounds = self.plan.stage_of(self.number)
        self.answered += 1
        has_enough = self.answered == (stage.count - stage.spare) * len(stage.releases)
        self._go_to(rounds.stop if has_enough else self.number + 1, rounds)

    def give_up(self, sites: Iterable[str]) -> None:
        """Go on without these sites, to the next round of the same release if there is one."""
        stage, rounds = self.plan.stage_of(self.number)
        self.left_in[[self.sites.index(site) for site in sites]] = self.number
        self._go_to(min(self.number + len(stage.releases), rounds.stop), rounds)

    def _go_to(self, number: int, rounds: range) -> None:
        self.passed = number - 1
        if number not in rounds:
            self.answered = 0
