"""Which of the plan's rounds comes next, and which sites take part in it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from flower_raco.arrays import Ints
from flower_raco.privacy.plan import Plan, Release


@dataclass
class Rota:
    """Rounds only go forward. One that is given up or not needed is skipped for good."""

    plan: Plan
    left_in: Ints
    """For each site of the roster, the round in which it was given up, or else 0."""
    passed: int = 0
    """The number of rounds that have been answered or skipped."""
    answered: int = 0
    """The number of rounds of the present stage that have been answered."""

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
        """How many sites can be given up in this round. None, if a release would never be made."""
        stage, rounds = self.plan.stage_of(self.number)
        width = len(stage.releases)
        if not self.plan.min_sites or not (self.answered >= width or self.number + width in rounds):
            return 0
        return int((self.left_in == 0).sum()) - self.plan.min_sites

    def count_answer(self) -> bool:
        """Go to the next round that is needed, and say whether that ends the stage."""
        stage, rounds = self.plan.stage_of(self.number)
        self.answered += 1
        has_enough = self.answered == (stage.count - stage.spare) * len(stage.releases)
        return self._go_to(rounds.stop if has_enough else self.number + 1, rounds)

    def give_up(self, sites: Iterable[int]) -> bool:
        """Go to the next round of the same release, and say whether the stage ends instead."""
        stage, rounds = self.plan.stage_of(self.number)
        self.left_in[np.array(list(sites))] = self.number
        return self._go_to(min(self.number + len(stage.releases), rounds.stop), rounds)

    def _go_to(self, number: int, rounds: range) -> bool:
        self.passed = number - 1
        if number not in rounds:
            self.answered = 0
        return number not in rounds
