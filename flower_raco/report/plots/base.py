"""The base class of every plot of a report."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import pandas as pd

from flower_raco.report.model import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK = "#1f5fa8"


@dataclass(frozen=True, eq=False)
class Plot(ABC):
    """A picture that is drawn from released values alone, and so costs no privacy."""

    report: Report
    history: pd.DataFrame

    title: ClassVar[str]
    """The heading of the plot's section of the page."""
    alt: ClassVar[str]
    """What the plot shows, for a reader who cannot see it."""
    note: ClassVar[str]

    @property
    @abstractmethod
    def applies(self) -> bool:
        """Whether the run has what this plot needs."""

    @abstractmethod
    def draw(self, figure: "Figure") -> None: ...


def legible(text: str) -> str:
    """A user's words without the control characters that would spoil an image's file."""
    return "".join(filter(str.isprintable, text))
