"""What a report says if one table was split over simulated sites by the values of a column."""

from pydantic import FiniteFloat

from flower_raco.assessment.results import ReportModel


class SimulatedSplit(ReportModel):
    """A split of one table over simulated sites that follows a column, and is not purely random."""

    column: str
    """The column that the split follows."""
    alpha: FiniteFloat | None
    """The concentration of a Dirichlet skew on the column, or None if each value is one site."""

    @property
    def note(self) -> str:
        """Sentences on how the sites were made."""
        how = f"with one site for each value of {self.column!r}"
        if self.alpha is not None:
            how = f"with a Dirichlet skew on {self.column!r} (alpha {self.alpha:g})"
        return (
            f"The sites are simulated: one table was split {how}. Such a split needs all the rows "
            "in one place, so it is only for simulations."
        )

    @property
    def conditions(self) -> list[str]:
        """What the guarantee must assume. A skew assumes nothing, as it deals each person alone."""
        if self.alpha is not None:
            return []
        return [
            f"It is public which values of {self.column!r} occur in the table. They were read from "
            "all its rows without noise, to make and name the simulated sites."
        ]
